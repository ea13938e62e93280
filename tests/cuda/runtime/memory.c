// The card's memory, which is the host's. A page that nothing writes to takes no room.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#include "card.h"

enum { PINNED = -1, LARGE_BYTES = 1 << 20 };

typedef struct Block {
  char *start;
  size_t size;
  int device;  // or PINNED
  struct Block *next;
} Block;

static Block *blocks;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static cudaError_t allocate(void **pointer, size_t size, int device) {
  size = size ? size : 1;
  *pointer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  Block *block = malloc(sizeof *block);
  pthread_mutex_lock(&lock);
  *block = (Block){*pointer, size, device, blocks};
  blocks = block;
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}

// An expandable segment reserves its addresses once. Mapping pages into them is then nothing to do.
CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
  return (CUresult)cudaMalloc((void **)pointer, size);
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size) { return (CUresult)cudaFree((void *)pointer); }

// Returns the link to the block that holds an address. It is null if there is none.
static Block **link_to(const char *address) {
  Block **link = &blocks;
  while (*link && (address < (*link)->start || address >= (*link)->start + (*link)->size)) link = &(*link)->next;
  return link;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
  int device;
  cudaGetDevice(&device);
  return allocate(pointer, size, device);
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) { return allocate(pointer, size, PINNED); }

cudaError_t cudaFree(void *pointer) {
  pthread_mutex_lock(&lock);
  Block **link = link_to(pointer), *block = *link;
  if (block) {
    *link = block->next;
    munmap(block->start, block->size);
    free(block);
  }
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  *attributes = (struct cudaPointerAttributes){.devicePointer = (void *)pointer, .hostPointer = (void *)pointer};
  pthread_mutex_lock(&lock);
  Block *block = *link_to(pointer);
  if (block) {
    attributes->type = block->device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = block->device == PINNED ? 0 : block->device;
  }
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}

static int has_values(size_t bytes) { return bytes <= LARGE_BYTES || !setting("NULL_CUDA_HOLLOW"); }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (bytes) count_launch();
  if (has_values(bytes)) memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, NULL);
  return cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
  if (bytes) count_launch();
  if (has_values(bytes)) memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemset(void *to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, NULL); }
