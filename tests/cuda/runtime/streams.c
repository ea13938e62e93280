// Streams and events. No work but a send is ever pending, so most waits only report themselves.
#include <cuda_runtime_api.h>
#include <time.h>

#include "card.h"

// If set, it is called at each wait of the host, with what is waited for.
void (*null_on_wait)(const char *what);

static cudaError_t wait_for(const char *what) {
  void (*report)(const char *) = null_on_wait;
  if (report) report(what);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
  null_await_sends();
  return wait_for("device");
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for("stream"); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for("event"); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  *stream = aligned_alloc(64, 64);  // torch keeps flags in the low bits of a stream's address
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  return cudaStreamIsCapturing(stream, status);
}

// An event holds the host's time when it was recorded.
struct CUevent_st {
  double milliseconds;
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = calloc(1, sizeof **event);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t stop) {
  *milliseconds = stop->milliseconds - start->milliseconds;
  return cudaSuccess;
}
