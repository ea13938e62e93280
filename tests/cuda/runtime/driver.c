// Enough of the driver for Triton, which then compiles and loads its kernels as for a real card.
#include <cuda.h>
#include <stdint.h>

#include "card.h"

#define ANSWER(place, value) (*(place) = (value), CUDA_SUCCESS)

static int anything;
#define HANDLE ((void *)&anything)

CUresult cuDriverGetVersion(int *version) { return ANSWER(version, VERSION_OF_CUDA); }
CUresult cuGetErrorString(CUresult error, const char **text) { return ANSWER(text, "null driver"); }
CUresult cuDeviceGet(CUdevice *device, int number) { return ANSWER(device, number); }
CUresult cuCtxGetDevice(CUdevice *device) { return ANSWER(device, 0); }
CUresult cuCtxGetCurrent(CUcontext *context) { return ANSWER(context, HANDLE); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return ANSWER(context, HANDLE); }
CUresult cuModuleLoad(CUmodule *module, const char *path) { return ANSWER(module, HANDLE); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return ANSWER(module, HANDLE); }
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) { return ANSWER(kernel, HANDLE); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return ANSWER(status, 0); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  *flags = 0;
  return ANSWER(is_active, 1);
}

// NVRTC, which compiles some of torch's eager kernels such as exp2, asks for this, and can do without.
CUresult cuGetExportTable(const void **table, const CUuuid *name) { return CUDA_ERROR_NOT_SUPPORTED; }

// It is asked only for the address that a pointer has on the card.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  return ANSWER((CUdeviceptr *)value, pointer);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return ANSWER(value, THREADS_IN_A_BLOCK);
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return ANSWER(value, REGISTERS_OF_A_KERNEL);
    default: return ANSWER(value, 0);
  }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return ANSWER(value, capability() / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return ANSWER(value, capability() % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return ANSWER(value, MULTIPROCESSORS);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return ANSWER(value, WARP);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return ANSWER(value, INT32_MAX);
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return ANSWER(value, REGISTERS_IN_A_BLOCK);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return ANSWER(value, SHARED_BYTES_IN_A_BLOCK);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return ANSWER(value, most_shared_bytes());
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return ANSWER(value, SHARED_BYTES_IN_A_MULTIPROCESSOR);
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return ANSWER(value, MEMORY_BUS_BITS);
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return ANSWER(value, 1000000);  // kHz
    default: return ANSWER(value, THREADS_IN_A_BLOCK);  // a limit that no caller finds too low
  }
}
