#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/common/rowwise/shortlist.h"
#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {

// The ranking of shortlist.h, for a __shared__ variable of blocks that are whole warps. Each block
// lists its own ranks, fetches those of the whole cluster, and places each by counting the higher.
class SharedRanking {
 public:
  __device__ void Clear() {
    if (threadIdx.x == 0) count_ = 0;
    __syncthreads();
  }

  __device__ void Add(uint64_t rank) {
    if (const uint32_t slot = atomicAdd(&count_, 1U); slot < kMaxRanked) ranks_[slot] = rank;
  }

  __device__ uint32_t Sort() {
    Cluster::Sync();
    // Each of a warp's first lanes has a block's count.
    const uint32_t count = Lane() < Cluster::count() ? *Cluster::Peer(&count_, Lane()) : 0;
    const uint32_t total = __reduce_add_sync(~0U, count);
    const bool fits = total <= kMaxRanked;
    for (int block = Warp(); fits && block < Cluster::count();
         block += static_cast<int>(blockDim.x / kWarpSize)) {
      const uint32_t before = __reduce_add_sync(~0U, Lane() < block ? count : 0);
      const uint32_t listed = __shfl_sync(~0U, count, block);
      for (uint32_t i = Lane(); i < listed; i += kWarpSize) {
        of_cluster_[before + i] = *Cluster::Peer(&ranks_[i], block);
      }
    }
    Cluster::Sync();  // Now nobody reads the lists.
    for (uint32_t own = threadIdx.x; fits && own < total; own += blockDim.x) {
      const uint64_t rank = of_cluster_[own];
      int place = 0;
#pragma unroll 8
      for (uint32_t other = 0; other < total; ++other) place += of_cluster_[other] > rank ? 1 : 0;
      ranks_[place] = rank;
    }
    __syncthreads();
    return total;
  }

  __device__ uint64_t operator[](uint32_t place) const { return ranks_[place]; }

 private:
  uint64_t ranks_[kMaxRanked];
  uint64_t of_cluster_[kMaxRanked];
  uint32_t count_;
};

}  // namespace kernelwire::cuda
