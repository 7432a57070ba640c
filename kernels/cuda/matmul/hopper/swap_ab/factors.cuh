#pragma once

// The scales, zero points and biases of a consumer thread's two columns. Their tables have any
// strides, which TMA could not follow, so threads load them, well before they need them.
//
// The main loop takes NoBlocks, ByteBlocks or NibbleBlocks for what varies along K. Each is made
// for a consumer's first step, and told of every step before its weights are widened.

#include <cstdint>

#include "kernels/cuda/hopper/widen_operand.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"

namespace kernelwire::cuda::hopper::swap_ab {

// A number for each of the two columns, on its way from memory.
struct ColumnCodes {
  CUTE_DEVICE void FetchScales(const Arguments& arguments, uint32_t bytes, uint32_t block,
                               const WarpColumns& own) {
    const auto scale = [&](int i) {
      const Table& table = arguments.halves[i].scales;
      return table.data + (block * table.block_stride +
                           (own.OfLane(i) >> table.column_shift) * table.column_stride);
    };
    if (bytes == 4) {
      for (int i = 0; i < 2; ++i) codes[i] = FetchBytes<4>(scale(i));
    } else if (bytes == 2) {
      for (int i = 0; i < 2; ++i) codes[i] = FetchBytes<2>(scale(i));
    } else if (bytes == 1) {
      for (int i = 0; i < 2; ++i) codes[i] = FetchBytes<1>(scale(i));
    }
  }

  CUTE_DEVICE void DecodeScales(DataType type, float (&scales)[2]) const {
    for (int i = 0; i < 2; ++i) scales[i] = __uint_as_float(codes[i]);
    VisitDecoder(type, [&](auto decode) {
      for (int i = 0; i < 2; ++i) scales[i] = decode(codes[i]);
    });
  }

  uint32_t codes[2] = {};
};

struct NoBlocks {
  static constexpr Scaling kScaling = Scaling::kNone;
  static constexpr bool kHasZeroPoints = false;
  static constexpr bool kScalesInFloat32 = false;  // With Scaling::kWeights.

  CUTE_DEVICE NoBlocks(const Arguments&, const WarpColumns&, int /*step*/) {}
  CUTE_DEVICE void BeginStep(int /*step*/, uint32_t /*turn*/) {}
  CUTE_DEVICE void BeginUnit(int /*unit*/) {}
};

// For 8-bit weights. A block is whole steps, and its scale has any type.
template <typename Config>
class ByteBlocks : public NoBlocks {
 public:
  static constexpr bool kScalesInFloat32 = Config::kRows > kMaxRowsForStepSums;
  static constexpr Scaling kScaling = kScalesInFloat32 ? Scaling::kWeights : Scaling::kAccumulators;

  CUTE_DEVICE ByteBlocks(const Arguments& arguments, const WarpColumns& own, int step)
      : NoBlocks(arguments, own, step), arguments_(arguments), own_(own) {
    Fetch(step);
  }

  CUTE_DEVICE void BeginStep(int step, uint32_t /*turn*/) {
    next_.DecodeScales(arguments_.linear.weights.scale.type, scales_);
    Fetch(step + arguments_.ways);
  }

  CUTE_DEVICE float2 scales() const { return {scales_[0], scales_[1]}; }

  // Takes float16, to which bytes widen fastest, and rounds once.
  CUTE_DEVICE uint32_t Scaled(uint32_t pair, int column) const {
    float low, high;
    DecodePair<DataType::kFloat16>(pair, low, high);
    return EncodePair<Config::kType>(low * scales_[column], high * scales_[column]);
  }

 private:
  CUTE_DEVICE void Fetch(int step) {
    const int block = min(step * Config::kStepK >> arguments_.block_shift, arguments_.last_block);
    next_.FetchScales(arguments_, arguments_.block_scale_bytes, block, own_);
  }

  const Arguments& arguments_;
  const WarpColumns& own_;
  ColumnCodes next_;
  float scales_[2];
};

// For 4-bit weights. The four lanes of a quad have the same columns, so they share the fetching:
// each takes one of four steps, or with small blocks one of a step's units of 16 bytes.
template <typename Config, bool kSmallBlocks, bool kZeros>
class NibbleBlocks {
  static constexpr DataType kType = Config::kType;

 public:
  // With few rows, it takes fewer instructions to scale a step's sums than its weights.
  static constexpr Scaling kScaling =
      !kSmallBlocks && Config::kRows <= 32 ? Scaling::kAccumulators : Scaling::kWeights;
  static constexpr bool kHasZeroPoints = kZeros;
  static constexpr bool kScalesInFloat32 = false;

  CUTE_DEVICE NibbleBlocks(const Arguments& arguments, const WarpColumns& own, int step)
      : arguments_(arguments), own_(own) {
    for (int i = 0; i < 2; ++i) {
      const Table& scales = arguments.halves[i].scales;
      first_scales_[i] = scales.data + own.OfLane(i) * scales.column_stride;
      // Or every fetch would work it out again. Tiles of 128 rows have no registers for that.
      if (Config::kRows != 128) asm volatile("" : "+l"(first_scales_[i]));
    }
    Fetch(step);
  }

  CUTE_DEVICE void BeginStep(int step, uint32_t turn) {
    if (turn % kPeriod == 0) {
      Decode();
      Fetch(step + kPeriod * arguments_.ways);
    }
    first_lane_ = turn % kPeriod * kStepBlocks;
    if (!kSmallBlocks) Select(turn);
  }

  CUTE_DEVICE void BeginUnit(int unit) {
    if (kSmallBlocks) Select(first_lane_ + unit);
  }

  CUTE_DEVICE float2 scales() const {
    float2 both;
    DecodePair<kType>(selected_scales_, both.x, both.y);
    return both;
  }
  CUTE_DEVICE uint32_t Scaled(uint32_t pair, int column) const {
    return MultiplyPairs<kType>(pair, Twice(selected_scales_, column));
  }
  CUTE_DEVICE uint32_t zero_pair(int column) const { return Twice(selected_zeros_, column); }

 private:
  static constexpr int kUnitK = 32;
  static constexpr uint32_t kStepBlocks = kSmallBlocks ? Config::kStepK / kUnitK : 1;
  static constexpr uint32_t kPeriod = 4 / kStepBlocks;  // The steps that one fetch serves.
  static constexpr uint32_t kOne = kType == DataType::kFloat16 ? 0x3C00 : 0x3F80;

  CUTE_DEVICE void Fetch(int step) {
    const int k = step * Config::kStepK + lane_k_;
    const uint32_t block = min(k >> arguments_.block_shift, arguments_.last_block);
    const auto scale = [&](int i) {
      return first_scales_[i] + uint64_t{block} * arguments_.halves[i].scales.block_stride;
    };
    if (arguments_.block_scale_bytes == 2) {
      for (int i = 0; i < 2; ++i) scale_codes_[i] = FetchBytes<2>(scale(i));
    } else if (arguments_.block_scale_bytes == 1) {
      for (int i = 0; i < 2; ++i) scale_codes_[i] = FetchBytes<1>(scale(i));
    }
    if constexpr (kHasZeroPoints) {
      for (int i = 0; i < 2; ++i) {
        const Table& zeros = arguments_.halves[i].zero_points;
        const uint32_t column = own_.groups[i] + OpaqueThread() % kWarpSize / 4;
        const uint32_t nibble = column * zeros.column_stride + block * zeros.block_stride;
        zero_codes_[i] = FetchBytes<1>(zeros.data + nibble / 2);
        zero_nibbles_ = i == 0 ? nibble % 2 : zero_nibbles_ | nibble % 2 * 2;
      }
    }
  }

  // Waits for the last Fetch, and makes its results those that Select takes.
  CUTE_DEVICE void Decode() {
    scales_ = __byte_perm(scale_codes_[0], scale_codes_[1], 0x5410);
    if (arguments_.block_scale_bytes == 1) {
      if (kType == DataType::kBFloat16 &&
          arguments_.linear.weights.scale.type == DataType::kFp8E8M0) {
        // Code 0 is a subnormal. The last code shifts to infinity, which times 0 is its NaN.
        const uint32_t powers = __vmaxu2(scales_ << 7, 0x00400040);
        scales_ = MultiplyAddPairs<kType>(powers, 0, powers);
      } else {
        scales_ = WidenPair<DataType::kFp8E4M3, kType, 0>(__byte_perm(scales_, 0, 0x20));
      }
    }
    if constexpr (kHasZeroPoints) {
      const auto code = [&](int i) { return zero_codes_[i] >> (zero_nibbles_ >> i) % 2 * 4; };
      zeros_ = WidenNibbles<DataType::kInt4, kType>(__byte_perm(code(0), code(1), 0x5410), 0,
                                                    OffsetInt4<kType>(0));
    }
  }

  // Moves on to the block that this lane of the quad fetched.
  CUTE_DEVICE void Select(int lane) {
    selected_scales_ = __shfl_sync(~0U, scales_, lane, 4);
    if constexpr (kHasZeroPoints) selected_zeros_ = __shfl_sync(~0U, zeros_, lane, 4);
  }

  const Arguments& arguments_;
  const WarpColumns& own_;
  const int lane_k_ =
      Lane() % 4 / kStepBlocks * arguments_.ways * Config::kStepK + Lane() % kStepBlocks * kUnitK;
  const uint8_t* first_scales_[2];
  // On their way from memory.
  uint32_t scale_codes_[2] = {kOne, kOne};
  uint32_t zero_codes_[2] = {};
  uint32_t zero_nibbles_ = 0;  // A bit for each: which half of its byte.
  // This lane's block, as pairs of both columns.
  uint32_t scales_ = 0;
  uint32_t zeros_ = 0;
  int first_lane_ = 0;  // Of those that have the current step.
  // The selected block.
  uint32_t selected_scales_ = 0;
  uint32_t selected_zeros_ = 0;
};

// What is the same all along K, and so is applied to the accumulators.
template <typename Config>
class ColumnFactors {
 public:
  // Of the consumers whose accumulators will be added up, only one may take the bias.
  CUTE_DEVICE void Fetch(const Arguments& arguments, const WarpColumns& own, bool takes_bias) {
    for (int i = 0; i < 2; ++i) {
      const auto* bias = static_cast<const uint8_t*>(arguments.halves[i].bias.data);
      if (takes_bias && bias != nullptr) biases_.codes[i] = FetchBytes<2>(bias + 2 * own.OfLane(i));
    }
    if constexpr (Config::kIsQuantized)
      scales_.FetchScales(arguments, arguments.column_scale_bytes, 0, own);
  }

  CUTE_DEVICE void ApplyTo(const Arguments& arguments, Accumulator<Config::kRows>& accumulators) {
    float scales[2] = {1, 1};
    if constexpr (Config::kIsQuantized) {
      if (arguments.column_scale_bytes != 0)
        scales_.DecodeScales(arguments.linear.weights.scale.type, scales);
      const bool widened_to_float16 = BitsOf(Config::kWeightType) == 8 &&
                                      ByteBlocks<Config>::kScalesInFloat32 &&
                                      arguments.block_scale_bytes != 0;
      if (!widened_to_float16) {
        for (float& scale : scales) scale *= OperandWidener<Config::kWeightType, kType>::kDivisor;
      }
    }
    float biases[2];
    DecodePair<kType>(biases_.codes[0] | biases_.codes[1] << 16, biases[0], biases[1]);
#pragma unroll
    for (int i = 0; i < accumulators.kSize; ++i) {
      const int column = accumulators.HalfOf(i);
      accumulators[i] = fmaf(accumulators[i], scales[column], biases[column]);
    }
  }

 private:
  static constexpr DataType kType = Config::kType;

  ColumnCodes scales_;
  ColumnCodes biases_;
};

}  // namespace kernelwire::cuda::hopper::swap_ab
