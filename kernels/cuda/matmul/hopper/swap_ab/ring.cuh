#pragma once

// The ring of stages between the producer warps and the consumers. Unlike a Pipeline's, its length
// and the size of its stages are known only at run time, since they follow the tile's width.

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"

namespace kernelwire::cuda::hopper::swap_ab {

inline constexpr int kMaxStages = 16;

struct Shared {
  uint8_t memory[kMaxSharedBytes - 1024];  // The stages, and the epilogue's buffers.
  uint64_t full[kMaxStages];
  uint64_t empty[kMaxStages];
  uint64_t rows_arrived[kMaxStages];  // If they are permuted before the stage is full.
  uint64_t residual_full[4];          // By consumer.
};

// Every thread calls it once: the consumers after Ring::Init, and the producers as late as they
// can.
CUTE_DEVICE void AwaitRing() { asm volatile("bar.sync 1;" ::: "memory"); }

// One warp's place in the ring.
class Ring {
 public:
  // The consumer warps share the work. A stage is full once its weights and its rows have arrived.
  template <int kWarps>
  CUTE_DEVICE static void Init(const Arguments& arguments, Shared& shared, int warp) {
    if (!cute::elect_one_sync()) return;
#pragma unroll
    for (int first = 0; first < kMaxStages; first += kWarps) {
      if (kMaxStages % kWarps != 0 && first + warp >= kMaxStages) break;
      Barrier::init(&shared.full[first + warp], 2);
      Barrier::init(&shared.empty[first + warp], arguments.tiling.width * kWarpgroupWarps);
      Barrier::init(&shared.rows_arrived[first + warp], 1);
    }
    cutlass::arch::fence_barrier_init();
  }

  CUTE_DEVICE Ring(const Arguments& arguments, Shared& shared, int first_stage)
      : arguments_(arguments), shared_(shared), stage_(first_stage) {}

  CUTE_DEVICE uint8_t* stage() const { return &shared_.memory[stage_ * arguments_.stage_bytes]; }

  CUTE_DEVICE uint64_t* full() const { return &shared_.full[stage_]; }
  CUTE_DEVICE uint64_t* rows_arrived() const { return &shared_.rows_arrived[stage_]; }

  CUTE_DEVICE void Acquire() const { Barrier::wait(&shared_.empty[stage_], lap_ ^ 1); }
  CUTE_DEVICE void WaitForRows() const { Barrier::wait(rows_arrived(), lap_); }
  CUTE_DEVICE void Wait() const { Barrier::wait(&shared_.full[stage_], lap_); }
  CUTE_DEVICE void Release() const {
    if (cute::elect_one_sync()) Barrier::arrive(&shared_.empty[stage_]);
  }

  CUTE_DEVICE void Advance(int stages) {
    stage_ += stages;
    if (stage_ >= arguments_.stages) {
      stage_ -= arguments_.stages;
      lap_ ^= 1;
    }
  }

 private:
  const Arguments& arguments_;
  Shared& shared_;
  int stage_;
  uint32_t lap_ = 0;
};

}  // namespace kernelwire::cuda::hopper::swap_ab
