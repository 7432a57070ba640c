#pragma once

#include <cutlass/arch/barrier.h>

#include <cstdint>
#include <cute/config.hpp>

#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda::hopper {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupWarps = 4;

CUTE_DEVICE int ThreadInWarpgroup() { return threadIdx.x % kWarpgroupThreads; }

// A value that all lanes hold. Saying so lets the compiler keep it in a uniform register.
CUTE_DEVICE int Uniform(int value) { return __shfl_sync(~0U, value, 0); }

// threadIdx.x, read anew. The compiler would keep all that follows from an earlier read in
// registers.
CUTE_DEVICE uint32_t OpaqueThread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Hands a ring of buffers back and forth between producer warps and consumer warps.
template <int kStages>
class Pipeline {
 public:
  // One side's place in the ring.
  struct Cursor {
    CUTE_DEVICE void Advance() {
      if (++stage == kStages) {
        stage = 0;
        lap ^= 1;
      }
    }

    int stage = 0;
    uint32_t lap = 0;
  };

  CUTE_DEVICE void Init(int consumer_warps, int producer_warps = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      Barrier::init(&full_[stage], producer_warps);
      Barrier::init(&empty_[stage], consumer_warps);
    }
  }

  // A whole producer warp waits for a buffer, and has one lane arrive at its barrier when it is
  // filled.
  CUTE_DEVICE uint64_t* Acquire(Cursor at) {
    Barrier::wait(&empty_[at.stage], at.lap ^ 1);
    __syncwarp();  // Or that lane could start the next lap before a late one has seen this one.
    return &full_[at.stage];
  }

  CUTE_DEVICE void Wait(Cursor at) { Barrier::wait(&full_[at.stage], at.lap); }

  // Called by a whole warp, once all its lanes are done with the buffer. Moves on to the next.
  CUTE_DEVICE void Release(Cursor& at) {
    if (Lane() == 0) Barrier::arrive(&empty_[at.stage]);
    at.Advance();
  }

  // The same for a buffer that the producers of all a cluster's blocks write to. Each block's
  // pipeline then counts the consumer warps of the whole cluster.
  CUTE_DEVICE void ReleaseToCluster(Cursor& at, int cluster_blocks) {
    Barrier::arrive(&empty_[at.stage], /*cta_id=*/Lane(), /*pred=*/Lane() < cluster_blocks);
    at.Advance();
  }

 private:
  uint64_t full_[kStages];
  uint64_t empty_[kStages];
};

// Ping-pong scheduling: consumer warpgroups issue their MMAs in rotation, so that one's MMAs
// overlap the others' softmax. All must take the same number of turns.
template <int kWarpgroups>
class PingPong {
 public:
  CUTE_DEVICE explicit PingPong(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) Pass();
  }

  CUTE_DEVICE void Take() const {
    cutlass::arch::NamedBarrier::sync(2 * kWarpgroupThreads, warpgroup_);
  }
  CUTE_DEVICE void Pass() const {
    const int next = warpgroup_ + 1 == kWarpgroups ? 0 : warpgroup_ + 1;
    cutlass::arch::NamedBarrier::arrive(2 * kWarpgroupThreads, next);
  }

 private:
  int warpgroup_;
};

}  // namespace kernelwire::cuda::hopper
