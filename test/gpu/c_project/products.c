/* Checks the GEMM that KERNEL names, exactly, on small integers. Prints the workspace that each call needed. */

#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "older.h"
#include "split.h"
#include "whole.h"

#define JOIN(kernel, suffix) kernel##_##suffix
#define OF(kernel, suffix) JOIN(kernel, suffix)
#define GEMM(suffix) OF(KERNEL, suffix)
#define EXPECT(status, call) expect(status, (int)(call), #call)
#define CHECK(call) EXPECT(0, call)

typedef struct {
    const char *name;
    int m, n, k;
    int skew; /* Each array starts this many elements into its memory, and each row is as much longer. */
    enum { PLAIN, OWN_WORKSPACE, GRAPH } way;
} product;

static CUcontext context;

static void expect(int expected, int status, const char *call) {
    if (status == expected) return;
    printf("%s gave %d: %s\n", call, status, GEMM(error_string)(status));
    exit(EXIT_FAILURE);
}

static void *to_device(const void *host, size_t bytes) {
    CUdeviceptr address;
    CHECK(cuMemAlloc(&address, bytes));
    CHECK(host ? cuMemcpyHtoD(address, host, bytes) : cuMemsetD8(address, 0xff, bytes));
    CHECK(cuStreamSynchronize(0));
    return (void *)(uintptr_t)address;
}

/* Integers from -2 to 2, and the same as f16 on the GPU. */
static uint16_t *random_operand(size_t count, signed char **numbers) {
    static const uint16_t bits[] = {0xc000, 0xbc00, 0, 0x3c00, 0x4000};
    uint16_t *host = malloc(2 * count), *device;
    *numbers = malloc(count);
    for (size_t at = 0; at < count; at++) host[at] = bits[((*numbers)[at] = (signed char)(rand() % 5 - 2)) + 2];
    device = to_device(host, 2 * count);
    free(host);
    return device;
}

static void launch(const product *p, GEMM(arguments) *arguments, size_t workspace_bytes) {
    CUstream stream;
    CUgraph graph;
    CUgraphExec replay;
    CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    if (p->way == OWN_WORKSPACE && workspace_bytes) {
        arguments->workspace = to_device(NULL, workspace_bytes);
        arguments->workspace_bytes = workspace_bytes - 1;
        EXPECT(ROCKWISE_BAD_WORKSPACE, GEMM(launch)(arguments, stream));
        arguments->workspace_bytes++;
    }
    if (p->way == GRAPH) CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK(GEMM(launch)(arguments, stream));
    if (p->way == GRAPH) {
        CHECK(cuStreamEndCapture(stream, &graph));
        CHECK(cuGraphInstantiateWithFlags(&replay, graph, 0));
        for (int repeat = 0; repeat < 2; repeat++) CHECK(cuGraphLaunch(replay, stream));
        CHECK(cuStreamSynchronize(stream));
        CHECK(cuGraphExecDestroy(replay));
        CHECK(cuGraphDestroy(graph));
    }
    CHECK(cuStreamSynchronize(stream));
}

static void *check(void *given) {
    const product *p = given;
    const int64_t pitch = p->k + p->skew, c_pitch = p->n + p->skew, c_count = p->m * c_pitch + p->skew;
    const int64_t a_strides[] = {pitch, 1}, b_strides[] = {1, pitch}, c_strides[] = {c_pitch, 1};
    GEMM(arguments) arguments = {.m = p->m, .n = p->n, .k = p->k};
    signed char *a, *w;
    float *c = malloc(4 * (size_t)c_count);
    size_t workspace_bytes;
    int wrong = 0;
    CHECK(cuCtxSetCurrent(context));
    arguments.a = random_operand((size_t)(p->m * pitch + p->skew), &a) + p->skew;
    arguments.b = random_operand((size_t)(p->n * pitch + p->skew), &w) + p->skew;
    arguments.c = (float *)to_device(NULL, 4 * (size_t)c_count) + p->skew;
    if (p->skew) arguments.a_strides = a_strides, arguments.b_strides = b_strides, arguments.c_strides = c_strides;
    CHECK(GEMM(workspace_bytes)(&arguments, &workspace_bytes));
    launch(p, &arguments, workspace_bytes);
    CHECK(cuMemcpyDtoH(c, (uintptr_t)(arguments.c - p->skew), 4 * (size_t)c_count));
    for (int64_t at = 0; at < c_count; at++) {
        int64_t row = (at - p->skew) / c_pitch, column = (at - p->skew) % c_pitch;
        int sum = 0, is_inside = column >= 0 && column < p->n;
        for (int k = p->skew; is_inside && k < p->k + p->skew; k++) sum += a[row * pitch + k] * w[column * pitch + k];
        wrong += is_inside ? c[at] != (float)sum : c[at] == c[at]; /* The gaps keep their NaN. */
    }
    printf("%s: %d wrong, workspace %zu\n", p->name, wrong, workspace_bytes);
    return NULL;
}

int main(void) {
    product products[] = {
        {"loaded while capturing", 136, 200, 1032, 0, GRAPH},
        {"aligned", 520, 648, 328, 0, PLAIN},
        {"padded", 136, 200, 1032, 8, OWN_WORKSPACE},
        {"misaligned", 37, 41, 75, 1, PLAIN},
        {"repacked", 331, 333, 335, 3, OWN_WORKSPACE},
        {"repacked in a graph", 331, 333, 335, 1, GRAPH},
        {"no k", 5, 8, 0, 1, PLAIN},
    };
    product in_thread = {"in a thread", 136, 200, 1032, 0, PLAIN};
    product after_reset = {"after a reset", 64, 64, 512, 0, PLAIN};
    pthread_t threads[4];
    CUdevice device;
    CHECK(cuInit(0));
    EXPECT(CUDA_ERROR_INVALID_CONTEXT, GEMM(load)());
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    for (size_t at = 0; at < sizeof products / sizeof *products; at++) check(&products[at]);

    CHECK(GEMM(unload)());
    for (int at = 0; at < 4; at++) CHECK(pthread_create(&threads[at], NULL, check, &in_thread));
    for (int at = 0; at < 4; at++) CHECK(pthread_join(threads[at], NULL));

    CHECK(cuDevicePrimaryCtxRelease(device)); /* This destroys it, and the modules with it. */
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    check(&after_reset);
    CHECK(GEMM(load)());
    return GEMM(unload)();
}
