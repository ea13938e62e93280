// The calls of the runtime, the driver, cuBLAS and NCCL that succeed and do nothing. None reads its arguments, so this
// file includes no header of theirs.
#include "card.h"

long null_launches;

#define IDLE(name) int name() { return 0; }
#define LAUNCH(name) int name() { count_launch(); return 0; }

LAUNCH(cudaLaunchKernel)
LAUNCH(cudaLaunchKernelExC)
LAUNCH(__cudaLaunchKernel)
LAUNCH(cuLaunchKernel)
LAUNCH(cuLaunchKernelEx)
LAUNCH(cublasDotEx)
LAUNCH(cublasGemmEx)
LAUNCH(cublasGemmStridedBatchedEx)
LAUNCH(cublasLtMatmul)
LAUNCH(cublasSdot_v2)
LAUNCH(cublasSgemm_v2)
LAUNCH(cublasSgemmEx)
LAUNCH(cublasSgemmStridedBatched)
LAUNCH(cublasSgemv_v2)
LAUNCH(cublasStrsm_v2)
LAUNCH(cublasStrsmBatched)

// What nvcc puts around each kernel.
IDLE(__cudaGetKernel)
IDLE(__cudaPopCallConfiguration)
IDLE(__cudaPushCallConfiguration)
IDLE(__cudaRegisterFatBinary)
IDLE(__cudaRegisterFatBinaryEnd)
IDLE(__cudaRegisterFunction)
IDLE(__cudaRegisterVar)
IDLE(__cudaUnregisterFatBinary)

// The runtime. All work is done at once, so every event and stream is ready.
IDLE(cudaDeviceCanAccessPeer)
IDLE(cudaEventQuery)
IDLE(cudaFuncSetAttribute)
IDLE(cudaGetLastError)
IDLE(cudaHostRegister)
IDLE(cudaHostUnregister)
IDLE(cudaPeekAtLastError)
IDLE(cudaStreamDestroy)
IDLE(cudaStreamGetPriority)
IDLE(cudaStreamQuery)
IDLE(cudaStreamWaitEvent)
IDLE(cudaThreadExchangeStreamCaptureMode)

// The driver.
IDLE(cuCtxGetLimit)
IDLE(cuCtxSetCurrent)
IDLE(cuCtxSetLimit)
IDLE(cuFuncSetAttribute)
IDLE(cuFuncSetCacheConfig)
IDLE(cuInit)
IDLE(cuModuleUnload)
IDLE(cuOccupancyMaxActiveClusters)
IDLE(cuTensorMapEncodeIm2col)
IDLE(cuTensorMapEncodeTiled)

// NCCL.
IDLE(ncclCommAbort)
IDLE(ncclCommDestroy)
IDLE(ncclCommFinalize)

// cuBLAS.
IDLE(cublasCreate_v2)
IDLE(cublasDestroy_v2)
IDLE(cublasGetMathMode)
IDLE(cublasGetPointerMode_v2)
IDLE(cublasSetMathMode)
IDLE(cublasSetPointerMode_v2)
IDLE(cublasSetStream_v2)
IDLE(cublasSetWorkspace_v2)
IDLE(cublasLtCreate)
IDLE(cublasLtMatmulDescCreate)
IDLE(cublasLtMatmulDescDestroy)
IDLE(cublasLtMatmulDescSetAttribute)
IDLE(cublasLtMatmulPreferenceCreate)
IDLE(cublasLtMatmulPreferenceDestroy)
IDLE(cublasLtMatmulPreferenceSetAttribute)
IDLE(cublasLtMatrixLayoutCreate)
IDLE(cublasLtMatrixLayoutDestroy)
IDLE(cublasLtMatrixLayoutSetAttribute)

// torch gives up on a product for which this finds no algorithm.
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
  *found = 1;
  return 0;
}
