#pragma once

// Two ways to accumulate a warpgroup's p x v. For both, call Clear before a tile, Update after each
// block but the last, and Finish after the last.

#include <cstdint>

#include "kernels/common/half_pair.h"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

// For 16-bit types, the tensor cores' own accumulation is precise enough.
template <int kHeadDim>
struct PlainAccumulator {
  struct Shared {};

  CUTE_DEVICE explicit PlainAccumulator(Shared&) {}

  CUTE_DEVICE void Clear() { accumulators.Clear(); }
  template <typename Rescale>
  CUTE_DEVICE void Update(const Rescale& rescale) {
    if (rescale.needed) accumulators.Scale(rescale.factors[0], rescale.factors[1]);
  }
  CUTE_DEVICE void Finish() {}

  Accumulator<kHeadDim> accumulators;
};

// With values that are all positive, summing this many keys at a time loses 1%; 16,384 lose 18%.
inline constexpr int kCarriedKeys = 1024;

// Two-level accumulation for FP8. The tensor cores truncate each FP8 product about 13 bits below
// the accumulator, so a long row would stop growing. Every kBlocks blocks, the accumulators'
// leading bits move to shared memory as bfloat16, and only the exact remainder stays in registers.
template <int kHeadDim, int kBlocks>
class CarriedAccumulator {
 public:
  struct Shared {
    uint4 units[kHeadDim / 16][kWarpgroupThreads];
  };

  CUTE_DEVICE explicit CarriedAccumulator(Shared& carried) : carried_(carried) {}

  CUTE_DEVICE void Clear() {
    accumulators.Clear();
    blocks_ = 0;
  }

  template <typename Rescale>
  CUTE_DEVICE void Update(const Rescale& rescale) {
    if (rescale.needed) {
      accumulators.Scale(rescale.factors[0], rescale.factors[1]);
      factors_[0] *= rescale.factors[0];
      factors_[1] *= rescale.factors[1];
    }
    if (++blocks_ % kBlocks != 0) return;
    if (blocks_ > kBlocks) AddCarried();
    Carry();
  }

  CUTE_DEVICE void Finish() {
    if (blocks_ >= kBlocks) AddCarried();
  }

  Accumulator<kHeadDim> accumulators;

 private:
  CUTE_DEVICE void AddCarried() {
#pragma unroll
    for (int i = 0; i < accumulators.kSize; i += 8) {
      const uint4 unit = carried_.units[i / 8][ThreadInWarpgroup()];
      const uint32_t pairs[4] = {unit.x, unit.y, unit.z, unit.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float low, high;
        DecodePair<DataType::kBFloat16>(pairs[j], low, high);
        accumulators[i + 2 * j] += low * factors_[j % 2];
        accumulators[i + 2 * j + 1] += high * factors_[j % 2];
      }
    }
  }

  CUTE_DEVICE void Carry() {
#pragma unroll
    for (int i = 0; i < accumulators.kSize; i += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float low, high;
        pairs[j] =
            EncodePair<DataType::kBFloat16>(accumulators[i + 2 * j], accumulators[i + 2 * j + 1]);
        DecodePair<DataType::kBFloat16>(pairs[j], low, high);
        accumulators[i + 2 * j] -= low;
        accumulators[i + 2 * j + 1] -= high;
      }
      carried_.units[i / 8][ThreadInWarpgroup()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    factors_[0] = factors_[1] = 1;
  }

  Shared& carried_;
  uint32_t blocks_ = 0;
  float factors_[2] = {1, 1};  // Rescaling not yet applied to the part in shared memory.
};

}  // namespace kernelwire::cuda::hopper
