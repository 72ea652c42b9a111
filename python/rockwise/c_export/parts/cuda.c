/* NVIDIA GPUs, through the driver API. A place is a context, whose id is never given to another. */

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpedantic" /* It has unnamed unions. */
#include <cuda.h>
#pragma GCC diagnostic pop

#if CUDA_VERSION < 12000
#error "Rockwise kernels need the headers of CUDA 12 or later"
#endif

#define RW_OUT_OF_MEMORY CUDA_ERROR_OUT_OF_MEMORY

typedef CUstream rw_stream;
typedef CUmodule rw_module;
typedef CUfunction rw_function;

typedef struct {
    int multiprocessors, shared_bytes, runs_binaries;
} rw_device;

static int rw_current_place(unsigned long long *place) {
    CUcontext context = NULL;
    RW_TRY(cuCtxGetCurrent(&context));
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    return cuCtxGetId(context, place);
}

static int rw_open_device(rw_device *result) {
    CUdevice device;
    int major, minor, capability;
    RW_TRY(cuCtxGetDevice(&device));
    RW_TRY(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    RW_TRY(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    RW_TRY(cuDeviceGetAttribute(&result->multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    RW_TRY(cuDeviceGetAttribute(&result->shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device));
    capability = 10 * major + minor;
    result->runs_binaries = major == RW_CAPABILITY / 10;
    if (capability == RW_CAPABILITY) return ROCKWISE_OK;
    return capability > RW_CAPABILITY && RW_RUNS_ON_LATER_GPUS ? ROCKWISE_OK : ROCKWISE_WRONG_DEVICE;
}

/* Loading and allocating would ruin a capture under way in any thread, unless this one's mode is relaxed. */
static int rw_relax_capture(void) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuThreadExchangeStreamCaptureMode(&mode);
    return (int)mode;
}

static void rw_restore_capture(int previous) {
    CUstreamCaptureMode mode = (CUstreamCaptureMode)previous;
    cuThreadExchangeStreamCaptureMode(&mode);
}

static int rw_open_module(rw_module *module, const rw_device *device, const rw_variant *variant) {
    for (int at = 0; at < variant->launch_count; at++)
        if (variant->launches[at].entry_shared_bytes > device->shared_bytes) return ROCKWISE_WRONG_DEVICE;
    /* A driver may refuse the cubin of a newer ptxas. */
    if (variant->binary && device->runs_binaries && !cuModuleLoadData(module, variant->binary)) return ROCKWISE_OK;
    return cuModuleLoadData(module, variant->ptx);
}

static int rw_find_function(rw_function *function, rw_module module, const rw_launch_shape *launch) {
    RW_TRY(cuModuleGetFunction(function, module, launch->entry));
    return cuFuncSetAttribute(*function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch->entry_shared_bytes);
}

static int rw_close_module(rw_module module) { return cuModuleUnload(module); }
static int rw_synchronize(void) { return cuCtxSynchronize(); }
static int rw_free(void *memory, rw_stream stream) { return cuMemFreeAsync((uintptr_t)memory, stream); }

static int rw_zero(void *memory, size_t bytes, rw_stream stream) {
    return cuMemsetD8Async((uintptr_t)memory, 0, bytes, stream);
}

static int rw_allocate(void **memory, size_t bytes, rw_stream stream) {
    CUdeviceptr address;
    RW_TRY(cuMemAllocAsync(&address, bytes, stream));
    *memory = (void *)(uintptr_t)address;
    return ROCKWISE_OK;
}

/* The grid's limits are those that every step has. */
static int rw_fits_grid(const rw_launch_shape *launch, const rw_step *step) {
    (void)launch, (void)step;
    return 1;
}

/* A kernel declares its own cluster size. */
static int rw_enqueue(rw_function function, const rw_launch_shape *launch, rw_step *step, rw_stream stream) {
    CUlaunchAttribute early;
    CUlaunchConfig config;
    memset(&early, 0, sizeof early);
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    memset(&config, 0, sizeof config);
    config.gridDimX = step->grid[0], config.gridDimY = step->grid[1], config.gridDimZ = step->grid[2];
    config.blockDimX = launch->block[0], config.blockDimY = launch->block[1], config.blockDimZ = launch->block[2];
    config.sharedMemBytes = launch->shared_bytes;
    config.hStream = stream;
    config.attrs = &early;
    config.numAttrs = (unsigned)launch->starts_early;
    return cuLaunchKernelEx(&config, function, step->count ? step->arguments : NULL, NULL);
}

static const char *rw_driver_error(int status) {
    const char *text = NULL;
    cuGetErrorString((CUresult)status, &text);
    return text;
}

/* Axes run from the contiguous one outwards. Strides are in bytes, and that axis has none. The im2col mode
   has `traversals`: the lower corners, the upper corners, and the strides of the spatial axes. */
RW_HELPER void rw_pass_tensor_map(rw_call *call, CUtensorMapDataType type, CUtensorMapSwizzle swizzle, rw_int address,
                                  unsigned rank, const rw_int *sizes, const rw_int *strides, const cuuint32_t *box,
                                  const int (*traversals)[3]) {
    cuuint32_t steps[5] = {1, 1, 1, 1, 1};
    cuuint64_t size_words[5], stride_words[5] = {0};
    CUtensorMap map __attribute__((aligned(128)));
    for (unsigned axis = 0; axis < rank; axis++) {
        size_words[axis] = (cuuint64_t)rw_within(&call->status, sizes[axis], 0, UINT64_MAX);
        if (axis)
            stride_words[axis - 1] = (cuuint64_t)rw_within(&call->status, strides[axis - 1], INT64_MIN, INT64_MAX);
    }
    if (call->status) return;
    if (traversals) {
        for (unsigned axis = 1; axis + 1 < rank; axis++) steps[axis] = (cuuint32_t)traversals[2][axis - 1];
        call->status = cuTensorMapEncodeIm2col(
            &map, type, rank, (void *)(uintptr_t)address, size_words, stride_words, traversals[0], traversals[1],
            box[0], box[1], steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    } else {
        call->status = cuTensorMapEncodeTiled(
            &map, type, rank, (void *)(uintptr_t)address, size_words, stride_words, box, steps,
            CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    }
    rw_pass(call, &map, sizeof map);
}
