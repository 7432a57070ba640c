#pragma once

// Two ways from a stage's weights to wgmma's A operand. Both widen a lane's pairs of one 16-byte
// unit of a column, and ask `blocks` for its zero point.

#include <bit>
#include <cstdint>
#include <cute/arch/copy_sm75.hpp>
#include <type_traits>

#include "kernels/cuda/hopper/widen_operand.cuh"
#include "kernels/cuda/hopper/widen_word.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"

namespace kernelwire::cuda::hopper::swap_ab {

// Where the first unit of a tile's column is in a stage.
template <typename Config>
CUTE_DEVICE uint32_t ColumnOffset(uint32_t index) {
  return Pinned(sizeof(typename Config::RowTile) +
                Swizzled(index * Config::kColumnBytes, Config::kColumnBytes));
}

// A quad's lanes all load the unit, and each picks its own codes. K keeps its order.
template <typename Config>
class UnitReader {
  using Widener = OperandWidener<Config::kWeightType, Config::kType>;
  using Float16Widener = OperandWidener<Config::kWeightType, DataType::kFloat16>;

 public:
  CUTE_DEVICE explicit UnitReader(Share share)
      : offset_(ColumnOffset<Config>(share.first_index + Lane() / 4)),
        distance_(share.distance * Config::kColumnBytes) {}

  CUTE_DEVICE void BeginStep(const uint8_t* stage) { stage_ = stage; }

  template <typename Blocks>
  CUTE_DEVICE void Widen(int unit, int column, const Blocks& blocks,
                         uint32_t (&pairs)[Widener::kPairs]) const {
    uint32_t offset = widener_.offset();
    if constexpr (Blocks::kHasZeroPoints) offset = widener_.OffsetFor(blocks.zero_pair(column));
    const auto& codes =
        *reinterpret_cast<const uint4*>(stage_ + column * distance_ + (offset_ ^ unit * 16));
    if constexpr (Blocks::kScalesInFloat32) {
      // For bytes, the two wideners have the same state.
      std::bit_cast<Float16Widener>(widener_).Widen(codes, offset, pairs);
    } else {
      widener_.Widen(codes, offset, pairs);
    }
  }

 private:
  const Widener widener_;
  const uint32_t offset_;
  const uint32_t distance_;
  const uint8_t* stage_;
};

// Each lane loads only its own word of the unit, which takes fewer instructions to widen. With
// quantized weights that permutes K, and so the rows too must be: see PermuteRows.
template <typename Config>
class WordReader {
  using Widener = WordWidener<Config::kWeightType, Config::kType>;

 public:
  CUTE_DEVICE explicit WordReader(Share share)
      : offset_(
            ColumnOffset<Config>(share.first_index + Lane() % 8 + Lane() / 8 % 2 * share.distance) ^
            Lane() / 16 * 16) {}

  CUTE_DEVICE void BeginStep(const uint8_t* stage) {
#pragma unroll
    for (int unit = 0; unit < kUnits; unit += 2) {
      cute::SM75_U32x4_LDSM_N::copy(
          *reinterpret_cast<const cute::uint128_t*>(stage + (offset_ ^ unit * 16)), words_[unit][0],
          words_[unit][1], words_[unit + 1][0], words_[unit + 1][1]);
    }
  }

  template <typename Blocks>
  CUTE_DEVICE void Widen(int unit, int column, const Blocks& blocks,
                         uint32_t (&pairs)[Widener::kPairs]) const {
    Widener widener;
    if constexpr (Blocks::kHasZeroPoints) widener = Widener(blocks.zero_pair(column));
    widener.Widen(words_[unit][column], pairs);
  }

 private:
  static constexpr int kUnits = Config::kColumnBytes / sizeof(uint4);

  const uint32_t offset_;
  uint32_t words_[kUnits][2];
};

template <typename Config>
using WeightReader = std::conditional_t<Config::kPermutesRows || !Config::kIsQuantized,
                                        WordReader<Config>, UnitReader<Config>>;

}  // namespace kernelwire::cuda::hopper::swap_ab
