#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/cuda/for_each.h"
#include "kernels/cuda/grid.h"

namespace kernelwire::cuda {

inline constexpr int kForEachThreads = 128;

template <typename Work>
__global__ void __launch_bounds__(kForEachThreads)
    ForEachKernel(const __grid_constant__ Work work, int64_t items) {
  const int64_t step = int64_t{gridDim.x} * kForEachThreads;
  for (int64_t item = int64_t{blockIdx.x} * kForEachThreads + threadIdx.x; item < items;
       item += step) {
    work(item);
  }
}

template <typename Work>
cudaError_t ForEach(const Work& work, cudaStream_t stream) {
  const int64_t items = work.items();
  if (items == 0) return cudaSuccess;
  ForEachKernel<<<BlocksFor(items, kForEachThreads), kForEachThreads, 0, stream>>>(work, items);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
