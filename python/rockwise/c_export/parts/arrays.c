/* Where the elements of an array lie, and the checks that a call makes of its arrays. */

enum { RW_INPUT, RW_OUTPUT, RW_INOUT };
enum { RW_OVERLAP_WORK = 100000 }; /* Slices take a few steps. Beyond this many, arrays count as overlapping. */

typedef struct {
    int role, bytes, rank;
    int hidden_axes; /* Leading axes of length 1, which the caller gives no strides for. */
    int batch_axes, contiguous_axis;
} rw_operand;

typedef struct {
    rw_operand operand;
    int is_empty;
    rw_int address, span;
    rw_int low, high; /* The half-open range of bytes that the elements lie in. */
    rw_int sizes[RW_MOST_AXES], strides[RW_MOST_AXES];
} rw_array;

/* Distances in bytes from the largest down, and how often each may be taken. */
typedef struct {
    int count, work;
    rw_int steps[2 * RW_MOST_AXES], times[2 * RW_MOST_AXES];
} rw_walk;

static void rw_add_steps(rw_walk *walk, const rw_array *array, int first_axis) {
    for (int axis = first_axis; axis < array->operand.rank; axis++) {
        rw_int step = rw_abs(array->strides[axis]) * array->operand.bytes;
        int at = 0;
        if (!step) continue;
        while (at < walk->count && walk->steps[at] > step) at++;
        if (at == walk->count || walk->steps[at] != step) {
            for (int later = walk->count++; later > at; later--) {
                walk->steps[later] = walk->steps[later - 1];
                walk->times[later] = walk->times[later - 1];
            }
            walk->steps[at] = step;
            walk->times[at] = 0;
        }
        walk->times[at] += array->sizes[axis] - 1;
    }
}

/* Whether the steps from `first` on can add up to a number from `least` to `most`. */
static int rw_reaches(rw_walk *walk, int first, rw_int least, rw_int most) {
    rw_int rest = 0, step, divisor, taken;
    if (most < 0 || least <= 0) return most >= 0;
    if (first == walk->count) return 0;
    divisor = step = walk->steps[first];
    for (int later = first + 1; later < walk->count; later++) {
        rest += walk->steps[later] * walk->times[later];
        for (rw_int other = walk->steps[later]; other;) {
            rw_int remainder = divisor % other;
            divisor = other;
            other = remainder;
        }
    }
    if (most - most % divisor < least) return 0;
    for (taken = rw_min(most / step, walk->times[first]); taken >= 0 && taken * step + rest >= least; taken--) {
        if (++walk->work > RW_OVERLAP_WORK) return 1;
        if (rw_reaches(walk, first + 1, least - taken * step, most - taken * step)) return 1;
    }
    return 0;
}

/* Walks up from the first byte of one array, and down from the last of the other, looking for a place to meet. */
static int rw_overlap(const rw_array *a, int a_first_axis, const rw_array *b, int b_first_axis) {
    rw_int distance = b->high - 1 - a->low;
    rw_walk walk;
    if (a->is_empty || b->is_empty || a->high <= b->low || b->high <= a->low) return 0;
    walk.count = walk.work = 0;
    rw_add_steps(&walk, a, a_first_axis);
    rw_add_steps(&walk, b, b_first_axis);
    return rw_reaches(&walk, 0, distance - (a->operand.bytes + b->operand.bytes - 2), distance);
}

static void rw_find_range(int *status, rw_array *array, int first_axis) {
    array->low = array->address;
    array->high = array->address + array->operand.bytes;
    for (int axis = first_axis; axis < array->operand.rank; axis++) {
        rw_int reach = rw_mul(status, array->sizes[axis] - 1, array->strides[axis] * array->operand.bytes);
        rw_int *end = reach < 0 ? &array->low : &array->high;
        *end += rw_within(status, reach, -INT64_MAX, INT64_MAX);
    }
    array->span = rw_within(status, array->high - array->low, 0, INT64_MAX) / array->operand.bytes;
}

/* Two indices of one element first differ on some axis. Shift them so that one is 0 there, and both are 0 before it. */
static int rw_overlaps_itself(int *status, const rw_array *array) {
    for (int axis = 0; axis < array->operand.rank; axis++) {
        rw_array first = *array, others = *array;
        if (array->sizes[axis] == 1) continue;
        others.sizes[axis]--;
        others.address += array->strides[axis] * array->operand.bytes;
        rw_find_range(status, &first, axis + 1);
        rw_find_range(status, &others, axis);
        if (rw_overlap(&first, axis + 1, &others, axis)) return 1;
    }
    return 0;
}

static void rw_set_dense_strides(int *status, rw_array *array) {
    int fastest = array->operand.contiguous_axis;
    rw_int stride = fastest < 0 ? 1 : array->sizes[fastest];
    for (int axis = array->operand.rank - 1; axis >= 0; axis--) {
        array->strides[axis] = axis == fastest ? 1 : stride;
        if (axis != fastest) stride = rw_within(status, stride * array->sizes[axis], 0, INT64_MAX);
    }
}

static int rw_has_wrong_layout(const rw_array *array) {
    int wanted = array->operand.contiguous_axis;
    if (wanted < 0 || array->sizes[wanted] == 1 || array->strides[wanted] == 1) return 0;
    for (int axis = array->operand.batch_axes; axis < array->operand.rank; axis++)
        if (array->strides[axis] == 1) return 1;
    return 0;
}

/* Completes an array whose sizes are set. Strides that reach no element become 0, as the guards expect. */
RW_HELPER int rw_bind_array(int *status, rw_array *array, rw_operand operand, const void *first,
                            const int64_t *strides) {
    array->operand = operand;
    array->address = (uintptr_t)first;
    array->is_empty = 0;
    for (int axis = 0; axis < operand.rank; axis++) {
        if (array->sizes[axis] < 0) rw_fail(status, ROCKWISE_BAD_SIZE);
        rw_within(status, array->sizes[axis], 0, INT64_MAX);
        array->is_empty |= array->sizes[axis] == 0;
    }
    RW_TRY(*status);
    if (!strides && !array->is_empty) rw_set_dense_strides(status, array);
    for (int axis = 0; axis < operand.rank; axis++) {
        if (array->is_empty || array->sizes[axis] == 1) array->strides[axis] = 0;
        else if (strides) array->strides[axis] = strides[axis - operand.hidden_axes];
    }
    rw_find_range(status, array, 0);
    RW_TRY(*status);
    if (!strides || array->is_empty) return ROCKWISE_OK;
    if (rw_has_wrong_layout(array)) return ROCKWISE_BAD_STRIDES;
    return operand.role != RW_INPUT && rw_overlaps_itself(status, array) ? ROCKWISE_BAD_STRIDES : ROCKWISE_OK;
}

static int rw_writes_nothing(const rw_array *arrays, int count) {
    int written = 0, empty = 0;
    for (int at = 0; at < count; at++) {
        written += arrays[at].operand.role != RW_INPUT;
        empty += arrays[at].operand.role != RW_INPUT && arrays[at].is_empty;
    }
    return written && written == empty;
}

/* A plain gpu.func does not say what it writes, so all its operands are inout, and one array may be passed twice. */
static int rw_is_passed_twice(const rw_array *a, const rw_array *b) {
    size_t bytes = sizeof(rw_int) * (size_t)a->operand.rank;
    return a->operand.role == RW_INOUT && b->operand.role == RW_INOUT && a->address == b->address
        && a->operand.bytes == b->operand.bytes && a->operand.rank == b->operand.rank
        && !memcmp(a->sizes, b->sizes, bytes) && !memcmp(a->strides, b->strides, bytes);
}

static int rw_check_addresses(const rw_array *arrays, int count) {
    for (const rw_array *a = arrays; a < arrays + count; a++)
        if (!a->is_empty && (!a->address || a->address % a->operand.bytes)) return ROCKWISE_BAD_POINTER;
    for (const rw_array *a = arrays; a < arrays + count; a++) {
        for (const rw_array *b = arrays; b < a; b++) {
            int is_written = a->operand.role != RW_INPUT || b->operand.role != RW_INPUT;
            if (is_written && !rw_is_passed_twice(a, b) && rw_overlap(a, 0, b, 0)) return ROCKWISE_OVERLAP;
        }
    }
    return ROCKWISE_OK;
}
