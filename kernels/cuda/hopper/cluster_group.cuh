#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/cuda/thread_group.cuh"

namespace kernelwire::cuda::hopper {

// The blocks of this thread's cluster.
struct Cluster {
  __device__ static int count() { return static_cast<int>(cute::cluster_shape().x); }

  // Unlike CuTe's, the compiler may move no load or store across it.
  __device__ static void Sync() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  // Another block's instance of a __shared__ variable.
  template <typename T>
  __device__ static const T* Peer(const T* own, int block) {
    const T* of_peer;
    asm("mapa.u64 %0, %1, %2;" : "=l"(of_peer) : "l"(own), "r"(block));
    return of_peer;
  }
};

// A ThreadGroup that spans a cluster, whose blocks are whole warps and a power of two in number.
class ClusterGroup {
 public:
  __device__ int rank() const { return block_rank_ * block_.size() + block_.rank(); }
  __device__ int size() const { return blocks_ * block_.size(); }
  __device__ static constexpr bool stopped() { return false; }

  template <typename T, typename Merge>
  __device__ T Reduce(T value, Merge merge) const {
    value = block_.Reduce(value, merge);
    __shared__ T of_block;
    if (block_.rank() == 0) of_block = value;
    Cluster::Sync();
    value = *Cluster::Peer(&of_block, block_.rank() & (blocks_ - 1));
    Cluster::Sync();  // The block may now overwrite it, or exit.
    return block_.ReduceLanes(value, merge, blocks_);
  }

 private:
  ThreadGroup block_;
  int block_rank_ = static_cast<int>(cute::block_rank_in_cluster());
  int blocks_ = Cluster::count();
};

}  // namespace kernelwire::cuda::hopper
