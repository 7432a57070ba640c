#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/cuda/for_each.h"
#include "kernels/cuda/grid.h"
#include "kernels/cuda/overlapped_launch.cuh"

namespace kernelwire::cuda {

inline constexpr int kForEachThreads = 128;

template <typename Work>
__global__ void __launch_bounds__(kForEachThreads)
    ForEachKernel(const __grid_constant__ Work work, int64_t items) {
  if constexpr (requires { work.writes_float32(); }) {
    FollowEarlierKernels(work.writes_float32());
  } else {
    FollowEarlierKernels(/*writes_float32=*/true);
  }
  const int64_t step = int64_t{gridDim.x} * kForEachThreads;
  for (int64_t item = int64_t{blockIdx.x} * kForEachThreads + threadIdx.x; item < items;
       item += step) {
    work(item);
  }
}

template <typename Work>
cudaError_t ForEach(const Work& work, LaunchSite site) {
  const int64_t items = work.items();
  if (items == 0) return cudaSuccess;
  return LaunchOverlapped<ForEachKernel<Work>>({BlocksFor(items, kForEachThreads), kForEachThreads},
                                               site, work, items);
}

}  // namespace kernelwire::cuda
