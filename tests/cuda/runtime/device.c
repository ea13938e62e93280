// What the runtime tells torch of the cards.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <string.h>

#include "card.h"

#define MEMORY_BYTES (80ul << 30)
#define ANSWER(place, value) (*(place) = (value), cudaSuccess)

static __thread int current;

cudaError_t cudaGetDeviceCount(int *count) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return ANSWER(count, visible && !*visible ? 0 : setting("NULL_CUDA_CARDS"));
}

cudaError_t cudaGetDevice(int *device) { return ANSWER(device, current); }
cudaError_t cudaSetDevice(int device) { return ANSWER(&current, device); }
cudaError_t cudaDriverGetVersion(int *version) { return ANSWER(version, VERSION_OF_CUDA); }
cudaError_t cudaRuntimeGetVersion(int *version) { return ANSWER(version, VERSION_OF_CUDA); }
cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) { return ANSWER(unused, *total = MEMORY_BYTES); }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
  *card = (struct cudaDeviceProp){
      .major = capability() / 10,
      .minor = capability() % 10,
      .totalGlobalMem = MEMORY_BYTES,
      .memoryBusWidth = MEMORY_BUS_BITS,
      .l2CacheSize = 50 << 20,
      .multiProcessorCount = MULTIPROCESSORS,
      .warpSize = WARP,
      .maxThreadsPerBlock = THREADS_IN_A_BLOCK,
      .maxThreadsDim = {THREADS_IN_A_BLOCK, THREADS_IN_A_BLOCK, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .sharedMemPerBlock = SHARED_BYTES_IN_A_BLOCK,
      .sharedMemPerBlockOptin = most_shared_bytes(),
      .sharedMemPerMultiprocessor = SHARED_BYTES_IN_A_MULTIPROCESSOR,
      .regsPerBlock = REGISTERS_IN_A_BLOCK,
      .regsPerMultiprocessor = REGISTERS_IN_A_BLOCK,
      .unifiedAddressing = 1,
      .cooperativeLaunch = 1,
  };
  strcpy(card->name, capability() == 90 ? "NVIDIA H100 80GB HBM3" : "NVIDIA A100-SXM4-80GB");
  return cudaSuccess;
}

// The runtime and the driver give their attributes the same numbers.
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  return (cudaError_t)cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = THREADS_IN_A_BLOCK,
      .numRegs = REGISTERS_OF_A_KERNEL,
      .ptxVersion = capability(),
      .binaryVersion = capability(),
  };
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared_bytes, unsigned flags) {
  return ANSWER(blocks, 2);
}

static int succeed(void) { return 0; }

// torch takes the driver's functions from here. It reads the answers of only these.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
  *function = succeed;
  if (!strcmp(name, "cuCtxGetCurrent")) *function = cuCtxGetCurrent;
  if (!strcmp(name, "cuDevicePrimaryCtxGetState")) *function = cuDevicePrimaryCtxGetState;
  if (!strcmp(name, "cuMemAddressReserve")) *function = cuMemAddressReserve;
  if (!strcmp(name, "cuMemAddressFree")) *function = cuMemAddressFree;
  return status ? ANSWER(status, cudaDriverEntryPointSuccess) : cudaSuccess;
}
