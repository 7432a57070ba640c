#pragma once

// A consumer warpgroup's way along K. Its 64 columns of the weights are wgmma's A operand, widened
// in registers if they are quantized, and the rows of a are its B operand, so the accumulators hold
// a tile's transpose. A consumer finishes each step before it starts the next: the other three keep
// the multiprocessor busy meanwhile.

#include <cstdint>

#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/factors.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/ring.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/weight_reader.cuh"

namespace kernelwire::cuda::hopper::swap_ab {

// The rows of a stage as wgmma's B operand. Unlike a SharedTile's, each instruction's descriptor is
// one addition away, which counts where instructions are this small.
struct RowOperand {
  uint64_t descriptor;
};

// StartProduct finds it by its argument's type.
template <Major kMajor>
CUTE_DEVICE uint64_t Slice(const RowOperand& rows, int step) {
  return rows.descriptor + step * kStepBytes / 16;
}

template <typename Config>
class Mainloop {
 public:
  using Accumulators = Accumulator<Config::kRows>;

  CUTE_DEVICE Mainloop(const Arguments& arguments, Shared& shared, Share share)
      : arguments_(arguments), share_(share), ring_(arguments, shared, share.way) {}

  // Sums this consumer's steps, and applies the scales and the bias.
  CUTE_DEVICE void Run(const WarpColumns& own, Accumulators& accumulators) {
    accumulators.Clear();
    accumulators.Pin();
    ColumnFactors<Config> factors;
    VisitBlocks([&]<typename Blocks>() {
      // Beside more sums than these, there are no registers for the factors until the end.
      constexpr bool kFetchesEarly = SumRows<Blocks>() <= 64;
      const bool takes_bias = blockIdx.x == 0 && share_.way == 0;
      if (kFetchesEarly) factors.Fetch(arguments_, own, takes_bias);
      RunWith<Blocks>(own, accumulators);
      if (!kFetchesEarly) factors.Fetch(arguments_, own, takes_bias);
    });
    factors.ApplyTo(arguments_, accumulators);
  }

 private:
  static constexpr DataType kType = Config::kType;
  static constexpr int kStepK = Config::kStepK;
  static constexpr int kColumnBytes = Config::kColumnBytes;
  // A batch of wgmma instructions runs while the next is widened. Tall tiles have few registers.
  static constexpr int kBatchK = Config::kIsQuantized && Config::kRows >= 32 ? 32 : 64;
  using RowTile = Config::RowTile;
  using Operand = RegisterTile<kType, kBatchK>;

  // Of all the accumulators that a thread holds.
  template <typename Blocks>
  static constexpr int SumRows() {
    return Config::kRows * (Blocks::kScaling == Scaling::kAccumulators ? 2 : 1);
  }

  // Calls visit<Blocks>() with the one that suits the scales.
  template <typename Visit>
  CUTE_DEVICE void VisitBlocks(Visit visit) const {
    if constexpr (BitsOf(Config::kWeightType) == 4) {
      const bool are_small = 1U << arguments_.block_shift < kStepK;
      if constexpr (Config::kWeightType == DataType::kInt4) {
        if (arguments_.halves[0].zero_points.data != nullptr) {
          return are_small ? visit.template operator()<NibbleBlocks<Config, true, true>>()
                           : visit.template operator()<NibbleBlocks<Config, false, true>>();
        }
      }
      are_small ? visit.template operator()<NibbleBlocks<Config, true, false>>()
                : visit.template operator()<NibbleBlocks<Config, false, false>>();
    } else {
      if constexpr (Config::kIsQuantized) {
        if (arguments_.block_scale_bytes != 0)
          return visit.template operator()<ByteBlocks<Config>>();
      }
      visit.template operator()<NoBlocks>();
    }
  }

  template <typename Blocks>
  CUTE_DEVICE void RunWith(const WarpColumns& own, Accumulators& accumulators) {
    const StepRange steps(arguments_);
    int step = steps.begin + share_.way;
    Blocks blocks(arguments_, own, step);
#pragma unroll 1
    for (uint32_t turn = 0; step < steps.end; step += arguments_.ways, ++turn) {
      blocks.BeginStep(step, turn);
      ring_.Wait();
      Step(blocks, accumulators);
      ring_.Release();
      ring_.Advance(arguments_.ways);
    }
  }

  template <typename Blocks>
  CUTE_DEVICE void Step(Blocks& blocks, Accumulators& accumulators) {
    const auto& rows = *reinterpret_cast<const RowTile*>(ring_.stage());
    constexpr bool kScalesSums = Blocks::kScaling == Scaling::kAccumulators;
    constexpr int kBatches = SumRows<Blocks>() == 128 ? 1 : 2;  // In flight.
    Accumulators step_sums;
    Accumulators& sums = kScalesSums ? step_sums : accumulators;
    uint64_t descriptor = wgmma_internal::Slice<Major::K>(rows, 0);
    asm("" : "+l"(descriptor));
    Operand operands[kBatches];
    reader_.BeginStep(ring_.stage());
#pragma unroll
    for (int batch = 0; batch < kStepK / kBatchK; ++batch) {
      if (batch >= kBatches) cute::warpgroup_wait<kBatches - 1>();
      Widen(batch, blocks, operands[batch % kBatches]);
      const int byte = batch * Operand::kRowBytes;
      const int unit = byte / kPanelBytes * RowTile::kPanelUnits + byte % kPanelBytes / 16;
      StartProduct<kType, Major::K>(sums, /*accumulate=*/!kScalesSums || batch > 0,
                                    operands[batch % kBatches], RowOperand{descriptor + unit});
    }
    AwaitProduct<0>(sums);
    if constexpr (kScalesSums) {
      const auto [left, right] = blocks.scales();
#pragma unroll
      for (int i = 0; i < sums.kSize; ++i)
        accumulators[i] += sums[i] * (sums.HalfOf(i) == 0 ? left : right);
    }
  }

  template <typename Blocks>
  CUTE_DEVICE void Widen(int batch, Blocks& blocks, Operand& operand) const {
    constexpr int kUnits = BytesOf(Config::kWeightType, kBatchK) / sizeof(uint4);
    constexpr int kPairs = 16 / BitsOf(Config::kWeightType);
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const int unit = batch * kUnits + i;
      blocks.BeginUnit(unit);
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        uint32_t pairs[kPairs];
        reader_.Widen(unit, column, blocks, pairs);
#pragma unroll
        for (int j = 0; j < kPairs; ++j) {
          if constexpr (Blocks::kScaling == Scaling::kWeights)
            pairs[j] = blocks.Scaled(pairs[j], column);
          operand.words[2 * (i * kPairs + j) + column] = pairs[j];
        }
      }
    }
  }

  const Arguments& arguments_;
  const Share share_;
  Ring ring_;
  WeightReader<Config> reader_{share_};
};

}  // namespace kernelwire::cuda::hopper::swap_ab
