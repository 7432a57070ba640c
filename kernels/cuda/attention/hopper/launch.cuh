#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/attention/hopper/attention.h"

namespace kernelwire::cuda::hopper {

// Launches a kernel whose blocks have Config::kThreads threads and a Config::Shared.
template <typename Config, auto kKernel>
cudaError_t LaunchKernel(dim3 blocks, cudaStream_t stream,
                         const typename Config::Arguments& arguments) {
  constexpr int kSharedBytes = sizeof(typename Config::Shared);
  static_assert(kSharedBytes <= 227 * 1024);
  static const cudaError_t configured =
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  if (configured != cudaSuccess) return configured;
  kKernel<<<blocks, Config::kThreads, kSharedBytes, stream>>>(arguments);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda::hopper
