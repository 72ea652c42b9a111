/* AMD GPUs, through the HIP runtime. A place is a device. */

#ifndef __HIP_PLATFORM_AMD__
#define __HIP_PLATFORM_AMD__
#endif
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpedantic"
#include <hip/hip_runtime_api.h>
#pragma GCC diagnostic pop

#define RW_OUT_OF_MEMORY hipErrorOutOfMemory

typedef hipStream_t rw_stream;
typedef hipModule_t rw_module;
typedef hipFunction_t rw_function;

typedef struct {
    int multiprocessors;
} rw_device;

static int rw_current_place(unsigned long long *place) {
    int ordinal;
    RW_TRY(hipGetDevice(&ordinal));
    *place = (unsigned long long)ordinal;
    return ROCKWISE_OK;
}

static int rw_open_device(rw_device *result) {
    hipDeviceProp_t properties;
    int ordinal;
    RW_TRY(hipGetDevice(&ordinal));
    RW_TRY(hipGetDeviceProperties(&properties, ordinal));
    result->multiprocessors = properties.multiProcessorCount;
    properties.gcnArchName[strcspn(properties.gcnArchName, ":")] = 0; /* As in gfx942:sramecc+:xnack- */
    return strcmp(properties.gcnArchName, RW_ARCH) ? ROCKWISE_WRONG_DEVICE : ROCKWISE_OK;
}

static int rw_relax_capture(void) { return 0; }
static void rw_restore_capture(int previous) { (void)previous; }

static int rw_open_module(rw_module *module, const rw_device *device, const rw_variant *variant) {
    (void)device;
    return hipModuleLoadData(module, variant->binary);
}

static int rw_find_function(rw_function *function, rw_module module, const rw_launch_shape *launch) {
    return hipModuleGetFunction(function, module, launch->entry);
}

static int rw_close_module(rw_module module) { return hipModuleUnload(module); }
static int rw_synchronize(void) { return hipDeviceSynchronize(); }
static int rw_free(void *memory, rw_stream stream) { return hipFreeAsync(memory, stream); }
static int rw_zero(void *memory, size_t bytes, rw_stream stream) { return hipMemsetAsync(memory, 0, bytes, stream); }
static int rw_allocate(void **memory, size_t bytes, rw_stream stream) { return hipMallocAsync(memory, bytes, stream); }

/* HIP counts the threads along each axis in 32 bits. */
static int rw_fits_grid(const rw_launch_shape *launch, const rw_step *step) {
    for (int axis = 0; axis < 3; axis++)
        if ((uint64_t)step->grid[axis] * launch->block[axis] > UINT32_MAX) return 0;
    return 1;
}

static int rw_enqueue(rw_function function, const rw_launch_shape *launch, rw_step *step, rw_stream stream) {
    void *extra[] = {
        HIP_LAUNCH_PARAM_BUFFER_POINTER, step->buffer, HIP_LAUNCH_PARAM_BUFFER_SIZE, &step->bytes, HIP_LAUNCH_PARAM_END,
    };
    return hipModuleLaunchKernel(function, step->grid[0], step->grid[1], step->grid[2], launch->block[0],
                                 launch->block[1], launch->block[2], launch->shared_bytes, stream, NULL, extra);
}

static const char *rw_driver_error(int status) { return hipGetErrorString((hipError_t)status); }
