/* As much of HIP's header as generated code uses, for the stand-in library. */

#include <stddef.h>

#ifndef __HIP_PLATFORM_AMD__
#error "The real header needs a platform"
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define HIP_LAUNCH_PARAM_BUFFER_POINTER ((void *)1)
#define HIP_LAUNCH_PARAM_BUFFER_SIZE ((void *)2)
#define HIP_LAUNCH_PARAM_END ((void *)3)
#define hipGetDeviceProperties hipGetDevicePropertiesR0600

typedef enum { hipSuccess, hipErrorOutOfMemory = 2, hipErrorUnknown = 999 } hipError_t;
typedef struct ihipStream_t *hipStream_t;
typedef struct ihipModule_t *hipModule_t;
typedef struct ihipModuleSymbol_t *hipFunction_t;

typedef struct {
    char before[388];
    int multiProcessorCount;
    char between[768], gcnArchName[256], after[56];
} hipDeviceProp_t;

hipError_t hipGetDevice(int *ordinal);
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int ordinal);
hipError_t hipDeviceSynchronize(void);
hipError_t hipModuleLoadData(hipModule_t *module, const void *image);
hipError_t hipModuleUnload(hipModule_t module);
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name);
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x,
                                 unsigned y, unsigned z, unsigned shared_bytes, hipStream_t stream, void **parameters,
                                 void **extra);
hipError_t hipMallocAsync(void **memory, size_t bytes, hipStream_t stream);
hipError_t hipMemsetAsync(void *memory, int byte, size_t bytes, hipStream_t stream);
hipError_t hipFreeAsync(void *memory, hipStream_t stream);
const char *hipGetErrorString(hipError_t status);

#ifdef __cplusplus
}
#endif
