#pragma once

// A consumer warpgroup's way along K. Its half of the weights is wgmma's 64-row A operand, widened
// in registers if they are quantized, and the rows of a are its B operand, so the accumulators hold
// a tile's transpose.

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/hopper/widen_pair.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"

namespace kernelwire::cuda::hopper::swap_ab {

// In this form the instruction that uses the pair does it for free.
CUTE_DEVICE uint32_t Twice(uint16_t half) {
  uint32_t pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half));
  return pair;
}

template <typename Config>
class Mainloop {
 public:
  CUTE_DEVICE Mainloop(const Arguments& arguments, Config::Shared& shared, int half)
      : shared_(shared), half_(half), block_shift_(arguments.block_shift) {}

  // Each step's weights are widened while the tensor cores work on the step before.
  CUTE_DEVICE void Run(int panels, Accumulator<Config::kRows>& accumulators) {
    accumulators.Clear();
    accumulators.Pin();
    Operand operands[2];
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      shared_.weight_pipeline.Wait(next_weights_);
      auto& stage = shared_.rings.weights[next_weights_.stage];
      next_weights_.Advance();
#pragma unroll
      for (int step = 0; step < Config::kStepsPerPanel; ++step) {
        const auto& weights = OperandOf(stage, step, operands[step % 2]);
        shared_.row_pipeline.Wait(next_rows_);
        StartProduct<kType, Major::K>(accumulators, /*accumulate=*/true, weights,
                                      shared_.rings.rows[next_rows_.stage]);
        next_rows_.Advance();
        cute::warpgroup_wait<1>();
        if (step > 0 || panel > 0) shared_.row_pipeline.Release(oldest_rows_);
      }
      // Quantized weights are all in registers by now. Of others, the last panel is still in use.
      if (Config::kIsQuantized || panel > 0) shared_.weight_pipeline.Release(oldest_weights_);
    }
    AwaitProduct<0>(accumulators);
  }

 private:
  static constexpr DataType kType = Config::kType;
  static constexpr DataType kWeightType = Config::kWeightType;
  using Operand = RegisterTile<kType, kStepK>;

  CUTE_DEVICE const auto& OperandOf(Config::WeightStage& stage, int step,
                                    Operand& registers) const {
    if constexpr (Config::kIsQuantized) {
      Widen(stage, step, registers);
      return registers;
    } else {
      return stage.halves[half_];
    }
  }

  // Each word of the operand is two adjacent weights, so a thread loads just those two codes. That
  // spares the weights a repacking, and the swizzle keeps the loads free of bank conflicts.
  CUTE_DEVICE void Widen(Config::WeightStage& stage, int step, Operand& operand) const {
    using Codes = std::conditional_t<Config::kHasBlocks, uint8_t, uint16_t>;
    constexpr int kUnitPairs = sizeof(uint4) / sizeof(Codes);
#pragma unroll
    for (int i = 0; i < Operand::kWords; ++i) {
      const int quad_pair = step * kStepK / 2 + i / 2 * 4;
      const uint4& unit = stage.halves[half_].At(RowOf(i % 2), quad_pair / kUnitPairs);
      const uint32_t codes =
          reinterpret_cast<const Codes*>(&unit)[quad_pair % kUnitPairs + Lane() % 4];
      if constexpr (Config::kHasBlocks) {
        const int block = 2 * quad_pair / kLeastBlockK * kLeastBlockK >> block_shift_;
        const auto both = stage.factors[block][half_ * kHalfColumns / 2 + ThreadInWarpgroup() / 4];
        const BlockFactors factors = both.columns[i % 2];
        // The product copies the high nibble into the upper half.
        const uint32_t pair =
            WidenNibbles<kWeightType, kType>(codes * 0x1001, 0, Twice(factors.zero));
        operand.words[i] = MultiplyPairs<kType>(pair, Twice(factors.scale));
      } else if constexpr (kWeightType == DataType::kInt8) {
        operand.words[i] = WidenInt8<kType>(codes);
      } else {
        operand.words[i] = WidenPair<kWeightType, kType, 0>(codes);
      }
    }
  }

  Config::Shared& shared_;
  const int half_;
  const int block_shift_;
  Pipeline<Config::kWeightStages>::Cursor next_weights_, oldest_weights_;
  Pipeline<Config::kRowStages>::Cursor next_rows_, oldest_rows_;
};

}  // namespace kernelwire::cuda::hopper::swap_ab
