#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

#include "kernels/cuda/grid.h"

namespace kernelwire::cuda {

// The threads of a block that share threadIdx.y and cooperate on one task, such as a row. Their
// number is a power of two. A group of more than one warp has its block to itself.
struct ThreadGroup {
  __device__ int rank() const { return static_cast<int>(threadIdx.x); }
  __device__ int size() const { return static_cast<int>(blockDim.x); }
  __device__ static constexpr bool stopped() { return false; }

  // Merges the values of all members, in a fixed order, and gives each of them the result. `merge`
  // is commutative. Every member must call it.
  template <typename T, typename Merge>
  __device__ T Reduce(T value, Merge merge) const {
    value = ReduceLanes(value, merge, min(size(), kWarpSize));
    const int warps = size() / kWarpSize;
    if (warps <= 1) return value;

    __shared__ T by_warp[kWarpSize];
    if (rank() % kWarpSize == 0) by_warp[rank() / kWarpSize] = value;
    __syncthreads();
    value = by_warp[rank() & (warps - 1)];
    __syncthreads();  // The next reduction overwrites it.
    return ReduceLanes(value, merge, warps);
  }

  // Within each group of `lanes` adjacent lanes.
  template <typename T, typename Merge>
  __device__ T ReduceLanes(T value, Merge merge, int lanes) const {
    static_assert(sizeof(T) % sizeof(uint32_t) == 0);
#pragma unroll 1
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      uint32_t words[sizeof(T) / sizeof(uint32_t)];
      std::memcpy(words, &value, sizeof(T));
      for (uint32_t& word : words) word = __shfl_xor_sync(LaneMask(), word, distance);
      T other;
      std::memcpy(&other, words, sizeof(T));
      value = merge(value, other);
    }
    return value;
  }

 private:
  // The members among this thread's warp.
  __device__ uint32_t LaneMask() const {
    if (size() >= kWarpSize) return ~0U;
    const unsigned first_lane = threadIdx.y * size() % kWarpSize;
    return ((1U << size()) - 1) << first_lane;
  }
};

}  // namespace kernelwire::cuda
