#pragma once

#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {

// The inclusive prefix sum of a number in each lane. Called by a whole warp.
__device__ __forceinline__ int SumUpToLane(int sum) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int lower = __shfl_up_sync(~0U, sum, distance);
    if (Lane() >= distance) sum += lower;
  }
  return sum;
}

}  // namespace kernelwire::cuda
