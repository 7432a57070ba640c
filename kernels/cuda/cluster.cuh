#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {

inline constexpr int kMaxClusterBlocks = 8;

// The blocks of this thread's cluster. Before Hopper, each block is a cluster of its own.
struct Cluster {
#if __CUDA_ARCH__ >= 900
  __device__ static int count() { return static_cast<int>(__clusterSizeInBlocks()); }
  __device__ static int rank() { return static_cast<int>(__clusterRelativeBlockRank()); }

  // Publishes what each block wrote to its own shared memory. A plain barrier.cluster would also
  // wait for a fence on all of global memory.
  __device__ static void SyncShared() {
    asm volatile(
        "fence.release.sync_restrict::shared::cta.cluster;"
        "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
            : "memory");
  }

  // The same, but quicker if the block is alone. Every thread must call it.
  __device__ static void Sync() { count() == 1 ? __syncthreads() : SyncShared(); }

  // Publishes writes to any memory.
  __device__ static void SyncAll() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  // Another block's instance of a __shared__ variable.
  template <typename T>
  __device__ static T* Peer(T* own, int block) {
    T* of_peer;
    asm("mapa.u64 %0, %1, %2;" : "=l"(of_peer) : "l"(own), "r"(block));
    return of_peer;
  }
#else
  __device__ static constexpr int count() { return 1; }
  __device__ static constexpr int rank() { return 0; }
  __device__ static void SyncShared() { __syncthreads(); }
  __device__ static void Sync() { __syncthreads(); }
  __device__ static void SyncAll() { __syncthreads(); }

  template <typename T>
  __device__ static T* Peer(T* own, int /*block*/) {
    return own;
  }
#endif
};

}  // namespace kernelwire::cuda
