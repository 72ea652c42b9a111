/* The last layer of a classifier, softmax(x @ w.T), on the GPU with no Python. It checks itself against doubles. */

#include <cuda.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "logits.h"
#include "softmax.h"

enum { ROWS = 77, FEATURES = 512, CLASSES = 64 }; /* The kernels take any number of rows. */

static uint16_t x[ROWS][FEATURES], w[CLASSES][FEATURES]; /* The bits of bf16 numbers. */
static float p[ROWS][CLASSES];

/* A kernel's error string explains the driver's statuses too. */
#define CHECK(call) check(call, #call, logits_error_string)

static void check(int status, const char *call, const char *(*error_string)(int)) {
    if (status == ROCKWISE_OK) return;
    fprintf(stderr, "%s: %s\n", call, error_string(status));
    exit(EXIT_FAILURE);
}

static uint16_t random_bf16(void) {
    float number = (float)rand() / (float)RAND_MAX - 0.5f;
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return (uint16_t)(bits >> 16);
}

static double widen(uint16_t bf16) {
    uint32_t bits = (uint32_t)bf16 << 16;
    float number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

static void *to_device(const void *host, size_t bytes) {
    CUdeviceptr address;
    CHECK(cuMemAlloc(&address, bytes));
    CHECK(cuMemcpyHtoD(address, host, bytes));
    return (void *)(uintptr_t)address;
}

static int count_wrong_in(int row) {
    double weights[CLASSES], total = 0;
    int wrong = 0;
    for (int column = 0; column < CLASSES; column++) {
        double logit = 0;
        for (int at = 0; at < FEATURES; at++) logit += widen(x[row][at]) * widen(w[column][at]);
        total += weights[column] = exp(logit);
    }
    for (int column = 0; column < CLASSES; column++)
        wrong += !(fabs(p[row][column] * total / weights[column] - 1) < 1e-4);
    return wrong;
}

int main(void) {
    CUdevice device;
    CUcontext context;
    CUstream stream;
    int wrong = 0;

    for (int at = 0; at < FEATURES; at++) {
        for (int row = 0; row < ROWS; row++) x[row][at] = random_bf16();
        for (int column = 0; column < CLASSES; column++) w[column][at] = random_bf16();
    }
    memset(p, 0xff, sizeof p); /* NaN, so that an element that is never written shows. */

    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuStreamCreate(&stream, CU_STREAM_DEFAULT));

    logits_arguments product = {
        .m = ROWS, .a = to_device(x, sizeof x), .b = to_device(w, sizeof w), .c = to_device(p, sizeof p),
    };
    softmax_arguments normalize = {.d0 = ROWS, .x = product.c, .y = to_device(p, sizeof p)};
    CHECK(logits_launch(&product, stream));
    check(softmax_launch(&normalize, stream), "softmax_launch", softmax_error_string);

    CHECK(cuStreamSynchronize(stream));
    CHECK(cuMemcpyDtoH(p, (uintptr_t)normalize.y, sizeof p));
    CHECK(logits_unload());
    CHECK(softmax_unload());
    CHECK(cuDevicePrimaryCtxRelease(device));

    for (int row = 0; row < ROWS; row++) wrong += count_wrong_in(row);
    printf("%s: %d of %d probabilities are wrong\n", wrong ? "FAIL" : "PASS", wrong, ROWS * CLASSES);
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
