// The card that the null runtime describes, and what it counts. `tests/cuda/counting.py` reads the counters.
#pragma once
#include <stdlib.h>

enum {
  MULTIPROCESSORS = 132,
  WARP = 32,
  THREADS_IN_A_BLOCK = 1024,
  REGISTERS_IN_A_BLOCK = 65536,
  REGISTERS_OF_A_KERNEL = 32,
  SHARED_BYTES_IN_A_BLOCK = 49152,
  SHARED_BYTES_IN_A_MULTIPROCESSOR = 233472,
  MEMORY_BUS_BITS = 5120,
  VERSION_OF_CUDA = 13000,
};

extern long null_launches, null_collectives;

// Of a kernel, a copy or a fill.
static inline void count_launch(void) { __atomic_add_fetch(&null_launches, 1, __ATOMIC_RELAXED); }

// Returns once all that this process has sent through NCCL has been received.
void null_await_sends(void);

static inline int setting(const char *name) {
  const char *text = getenv(name);
  return text ? atoi(text) : 0;
}

// 90 for an H100, and 80 for an A100.
static inline int capability(void) { return setting("NULL_CUDA_CAPABILITY"); }

static inline int most_shared_bytes(void) { return capability() == 90 ? 232448 : 166912; }
