#pragma once

// Which steps each worker warp takes, and where it leaves their sums.

#include <cstdint>

#include "base/portable.h"
#include "kernels/cuda/matmul/hopper/gemv/config.cuh"

namespace kernelwire::cuda::hopper::gemv {

// A warp's steps, and where in the block's strips they begin.
struct Share {
  // Moves `step` into the range of a strip.
  CUTE_DEVICE void Carry(const Plan& plan) {
    const uint32_t strips = __umulhi(2 * step, plan.step_reciprocal);
    strip += strips;
    step -= strips * plan.steps;
  }

  uint32_t strip;
  uint32_t step;
  int steps;
};

// The steps of a block's strips, one strip after the other, cut into a share for each warp.
struct Schedule {
  CUTE_DEVICE explicit Schedule(const Plan& plan)
      : first_strip(blockIdx.x * plan.block_strips +
                    min(blockIdx.x, plan.longer_blocks) * plan.tile_strips),
        strips(plan.block_strips + (blockIdx.x < plan.longer_blocks ? plan.tile_strips : 0)),
        warp_steps((strips * plan.steps + kWorkerWarps - 1) / kWorkerWarps) {}

  template <typename Format>
  CUTE_DEVICE Share ShareOf(const Plan& plan, uint32_t warp) const {
    const uint32_t first = Format::kStride == 1 ? warp * warp_steps : warp;
    const int left = strips * plan.steps - first;
    Share share = {.step = first,
                   .steps = Format::kStride == 1 ? min(left, static_cast<int>(warp_steps))
                                                 : (left + kWorkerWarps - 1) / kWorkerWarps};
    share.Carry(plan);
    return share;
  }

  uint32_t first_strip;
  uint32_t strips;
  uint32_t warp_steps;
};

// The sums of the steps that a warp has in a strip. Adjacent steps leave theirs at the sum of the
// strip's and the warp's numbers, which no other two share. Steps that are taken in turn leave them
// in the strip's own rows, at the number of the first.
template <typename Format>
using PartialSums = float2[kMaxStrips * Format::kStride + kWorkerWarps][kStripPairs];

// A finisher's pair of columns.
template <typename Format>
class OwnPair {
 public:
  CUTE_DEVICE static uint32_t Finisher() { return threadIdx.x - kWorkers; }
  // Among the block's strips, and the strip's pairs.
  CUTE_DEVICE static uint32_t strip() { return Finisher() / kStripPairs; }
  CUTE_DEVICE static uint32_t number() { return Finisher() % kStripPairs; }

  CUTE_DEVICE OwnPair(const Plan& plan, const Schedule& schedule, const PartialSums<Format>& sums) {
    uint32_t first_part = strip() * kWorkerWarps;
    count_ = min(plan.steps, uint32_t{kWorkerWarps});
    if constexpr (Format::kStride == 1) {
      const uint32_t first_step = strip() * plan.steps;
      const uint32_t first_warp = first_step / schedule.warp_steps;
      first_part = strip() + first_warp;
      count_ = (first_step + plan.steps - 1) / schedule.warp_steps - first_warp + 1;
    }
    if (strip() >= schedule.strips) first_part = count_ = 0;
    parts_ = &sums[first_part][number()];
    asm volatile("" : "+r"(count_));  // Or the divisions would wait for the sums.
  }

  CUTE_DEVICE bool exists() const { return count_ != 0; }

  // Once the workers have arrived at Summed.
  CUTE_DEVICE float2 Sums(float factor) const {
    float2 total = {};
#pragma unroll
    for (int i = 0; i < kWorkerWarps; ++i) {
      const float2 part = i < count_ ? parts_[i * kStripPairs] : float2{};
      total = {total.x + part.x, total.y + part.y};
    }
    return {total.x * factor, total.y * factor};
  }

 private:
  const float2* parts_;
  uint32_t count_;
};

}  // namespace kernelwire::cuda::hopper::gemv
