#pragma once

#include <cooperative_groups.h>

#include "kernels/cuda/thread_group.cuh"

namespace kernelwire::cuda::hopper {

// A ThreadGroup that spans a cluster, whose blocks are whole warps and a power of two in number.
struct ClusterGroup {
  using Cluster = cooperative_groups::cluster_group;

  __device__ int rank() const { return static_cast<int>(Cluster::thread_rank()); }
  __device__ int size() const { return static_cast<int>(Cluster::num_threads()); }
  __device__ static constexpr bool stopped() { return false; }

  template <typename T, typename Merge>
  __device__ T Reduce(T value, Merge merge) const {
    const ThreadGroup block;
    const auto blocks = static_cast<int>(Cluster::num_blocks());
    value = block.Reduce(value, merge);

    __shared__ T of_block;
    if (block.rank() == 0) of_block = value;
    Cluster::sync();
    value = *Cluster::map_shared_rank(&of_block, block.rank() & (blocks - 1));
    Cluster::sync();  // The block may now overwrite it, or exit.
    return block.ReduceLanes(value, merge, blocks);
  }
};

}  // namespace kernelwire::cuda::hopper
