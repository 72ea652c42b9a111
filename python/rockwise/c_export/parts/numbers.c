/* The operations of formulas. They give Python's results, or else record a failure: nothing ever wraps. */

#include <stdlib.h>
#include <string.h>

#define RW_HELPER static __attribute__((unused))
#define RW_LARGEST (((rw_int)1 << 126) - 1) /* So no sum of two numbers overflows. */
#define RW_TRY(call) do { int rw_status = (int)(call); if (rw_status) return rw_status; } while (0)

__extension__ typedef __int128 rw_int;

/* The first failure stays in the status, so a formula is checked once, after it is evaluated. */
RW_HELPER rw_int rw_fail(int *status, int failure) {
    if (!*status) *status = failure;
    return 0;
}

RW_HELPER rw_int rw_within(int *status, rw_int a, rw_int least, rw_int most) {
    return least <= a && a <= most ? a : rw_fail(status, ROCKWISE_TOO_LARGE);
}

/* As operators, these would draw warnings wherever a formula compares constants. */
RW_HELPER int rw_eq(rw_int a, rw_int b) { return a == b; }
RW_HELPER int rw_ne(rw_int a, rw_int b) { return a != b; }
RW_HELPER int rw_lt(rw_int a, rw_int b) { return a < b; }
RW_HELPER int rw_le(rw_int a, rw_int b) { return a <= b; }
RW_HELPER int rw_gt(rw_int a, rw_int b) { return a > b; }
RW_HELPER int rw_ge(rw_int a, rw_int b) { return a >= b; }

RW_HELPER rw_int rw_min(rw_int a, rw_int b) { return a < b ? a : b; }
RW_HELPER rw_int rw_max(rw_int a, rw_int b) { return a > b ? a : b; }
RW_HELPER rw_int rw_abs(rw_int a) { return a < 0 ? -a : a; }
RW_HELPER rw_int rw_add(int *status, rw_int a, rw_int b) { return rw_within(status, a + b, -RW_LARGEST, RW_LARGEST); }
RW_HELPER rw_int rw_sub(int *status, rw_int a, rw_int b) { return rw_add(status, a, -b); }

RW_HELPER rw_int rw_mul(int *status, rw_int a, rw_int b) {
    int is_safe = (rw_abs(a) | rw_abs(b)) >> 63 == 0 || b == 0 || rw_abs(a) <= RW_LARGEST / rw_abs(b);
    return is_safe ? a * b : rw_fail(status, ROCKWISE_TOO_LARGE);
}

RW_HELPER rw_int rw_floordiv(int *status, rw_int a, rw_int b) {
    return b ? a / b - ((a < 0) != (b < 0) && a % b != 0) : rw_fail(status, ROCKWISE_BAD_SIZE);
}

RW_HELPER rw_int rw_mod(int *status, rw_int a, rw_int b) { return a - rw_floordiv(status, a, b) * b; }
RW_HELPER rw_int rw_ceil_div(int *status, rw_int a, rw_int b) { return -rw_floordiv(status, -a, b); }

RW_HELPER rw_int rw_reciprocal_shift(rw_int divisor) {
    int shift = 0;
    while ((rw_int)1 << shift < divisor) shift++;
    return shift;
}

RW_HELPER rw_int rw_reciprocal(int *status, rw_int divisor) {
    rw_int power = rw_mul(status, (rw_int)1 << 31, (rw_int)1 << rw_reciprocal_shift(divisor));
    return rw_ceil_div(status, power, rw_max(divisor, 1));
}

/* A float scalar travels as the signed integer with its bits. */
RW_HELPER rw_int rw_bits_of(const void *scalar, size_t bytes) {
    uint64_t bits = 0;
    rw_int sign = (rw_int)1 << (8 * bytes - 1);
    memcpy(&bits, scalar, bytes);
    return (bits ^ sign) - sign;
}
