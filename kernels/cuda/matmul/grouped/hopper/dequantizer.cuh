#pragma once

// Turns a thread's quantized weights into the tensor cores' A operand. Each weight is rounded once,
// to a's type.

#include <cstdint>

#include "kernels/cuda/hopper/widen_pair.cuh"
#include "kernels/cuda/matmul/grouped/hopper/config.cuh"
#include "kernels/cuda/matmul/grouped/hopper/fp4.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"

namespace kernelwire::cuda::hopper::grouped {

// A quad shares its columns' scales and zero points: each lane fetches those of one step in four,
// straight from global memory and four steps ahead. A half step lies within one block.
inline constexpr int kFactorSteps = 4;

template <typename Config>
class Dequantizer {
  static constexpr DataType kType = Config::kType;
  static constexpr DataType kFrom = Config::kWeightType;
  static constexpr bool kIsInteger = kFrom == DataType::kInt4 || kFrom == DataType::kInt8;
  static constexpr bool kIsMx = kFrom == DataType::kFp4E2M1;
  static constexpr int kOwnColumns = 2 * Config::kSlabs;

 public:
  // A narrow scale is a number of a's type, and multiplies two weights at once. Any other takes
  // them through float32.
  static constexpr bool kMayBeNarrow = kIsMx ? kType == DataType::kBFloat16 : Config::kBits == 4;

  CUTE_DEVICE Dequantizer(const Arguments& arguments, const Work& work) : arguments_(arguments) {
    ForEachIndex<kOwnColumns>([&](int i) {
      const int column = WarpColumns<Config>::OfWeights(arguments, work, i / 2, i % 2);
      scale_columns_[i] = arguments.scales.data + arguments.scales.StartOf(work.expert, column);
      asm volatile("" : "+l"(scale_columns_[i]));  // Or each fetch would add the table's address.
      if (HasZeroPoints()) zero_columns_[i] = arguments.zero_points.StartOf(work.expert, column);
    });
    Fetch(0);
  }

  CUTE_DEVICE bool is_narrow() const { return is_narrow_; }

  // Before every step that is a multiple of kFactorSteps.
  CUTE_DEVICE void Advance(uint32_t step) {
    if constexpr (Config::kBits == 4) {
      PackScales();
    } else {
      ForEachIndex<2 * kOwnColumns>([&](int i) { scales_[i] = scale_codes_[i]; });
      VisitDecoder(arguments_.scales.type, [&](auto decode) {
        for (uint32_t& scale : scales_) scale = __float_as_uint(decode(scale));
      });
    }
    if (HasZeroPoints()) {
      ForEachZeroPoint(step, [&](int i, uint32_t index) {
        if (Config::kBits == 4) zero_codes_[i] >>= index % 2 * 4;
      });
      ForEachIndex<kOwnColumns>([&](int i) { zeros_[i] = Both(&zero_codes_[2 * i]); });
    }
    Fetch(step + kFactorSteps);
  }

  // `codes` are a step of one slab as ldmatrix loads it: words alternate between the two halves.
  template <bool kIsNarrow>
  CUTE_DEVICE void Widen(const uint32_t (&codes)[Config::kBits], uint32_t step, int slab,
                         RegisterTile<kType, kStepK>& operand) const {
    const auto of_step = [&](uint32_t own) {
      return __shfl_sync(~0U, own, step % kFactorSteps, 4);
    };
    ForEachIndex<2>([&](int half) {
      const int column = 2 * slab + half;
      const uint32_t zeros = kIsInteger ? of_step(zeros_[column]) : 0;
      const uint32_t first = of_step(scales_[2 * column]);
      const uint32_t second = Config::kBits == 4 ? first : of_step(scales_[2 * column + 1]);
      ForEachIndex<kStepK / 8>([&](int octet) {
        constexpr int kWordPairs = 16 / Config::kBits;
        const uint32_t word = codes[octet / kWordPairs * 2 + half];
        const int pair = octet % kWordPairs;
        const int block = octet / 4;
        uint32_t& result = operand.words[2 * octet + half];
        if constexpr (kIsNarrow) {
          result =
              MultiplyPairs<kType>(Unscaled(word, pair, Twice(zeros, block)), Twice(first, block));
        } else {
          const float scale = WideScale(block == 0 ? first : second, block);
          float low, high;
          DecodePair<DataType::kFloat16>(AsFloat16(word, pair, Twice(zeros, block)), low, high);
          result = EncodePair<kType>(low * scale, high * scale);
        }
      });
    });
  }

 private:
  CUTE_DEVICE bool HasZeroPoints() const {
    return kIsInteger && arguments_.zero_points.data != nullptr;
  }

  CUTE_DEVICE static uint32_t Both(const uint32_t* halves) {
    return __byte_perm(halves[0], halves[1], 0x5410);
  }

  // The block of one of this lane's two half steps.
  CUTE_DEVICE uint32_t BlockOf(const FactorTable& table, uint32_t step, int half) const {
    const uint32_t half_step =
        min(2 * (step + Lane() % kFactorSteps) + half, arguments_.last_half_step);
    return kIsMx ? half_step : table.BlockOf(half_step);
  }

  template <typename Visit>
  CUTE_DEVICE void ForEachZeroPoint(uint32_t step, Visit visit) const {
    const FactorTable& table = arguments_.zero_points;
    ForEachIndex<2 * kOwnColumns>([&](int i) {
      visit(i, zero_columns_[i / 2] + BlockOf(table, step, i % 2) * table.block_stride);
    });
  }

  CUTE_DEVICE void Fetch(uint32_t step) {
    const FactorTable& table = arguments_.scales;
    const auto fetch = [&](auto load) {
      ForEachIndex<2 * kOwnColumns>([&](int i) {
        scale_codes_[i] = load(scale_columns_[i / 2] +
                               uint64_t{BlockOf(table, step, i % 2)} * table.block_stride);
      });
    };
    if (kIsMx || (Config::kBits == 8 && table.type == DataType::kFp8E8M0)) {
      fetch([](const uint8_t* from) { return FetchBytes<1>(from); });
    } else if (Config::kBits == 4 || IsHalf(table.type)) {
      fetch([](const uint8_t* from) { return FetchBytes<2>(from); });
    } else if (table.data != nullptr) {
      fetch([](const uint8_t* from) { return FetchBytes<4>(from); });
    }
    if (!HasZeroPoints()) return;
    ForEachZeroPoint(step, [&](int i, uint32_t index) {
      zero_codes_[i] = FetchBytes<1>(arguments_.zero_points.data + index / (8 / Config::kBits));
    });
  }

  // A column's two codes share a word. A narrow E8M0 scale also makes up for the 2^-126 by which
  // Unscaled is off, and so must be under 2.
  CUTE_DEVICE void PackScales() {
    uint32_t any = 0;
    ForEachIndex<kOwnColumns>([&](int i) { any |= scales_[2 * i] = Both(&scale_codes_[2 * i]); });
    if constexpr (!kIsMx) {
      is_narrow_ = arguments_.scales.type == kType;
    } else if constexpr (kMayBeNarrow) {
      is_narrow_ = __all_sync(~0U, (any & 0x00800080) == 0);
      if (is_narrow_)
        ForEachIndex<kOwnColumns>(
            [&](int i) { scales_[2 * i] = scales_[2 * i] * 128 + 0x3F003F00; });
    }
  }

  CUTE_DEVICE static float WideScale(uint32_t word, int block) {
    if constexpr (Config::kBits == 8) return __uint_as_float(word);
    constexpr DataType kOtherHalf =
        kType == DataType::kFloat16 ? DataType::kBFloat16 : DataType::kFloat16;
    float scale = 0;
    VisitDecoder(kIsMx ? DataType::kFp8E8M0 : kOtherHalf,
                 [&](auto decode) { scale = decode(word >> 16 * block & 0xFFFF); });
    return scale;
  }

  // What a narrow scale multiplies.
  CUTE_DEVICE static uint32_t Unscaled(uint32_t codes, int pair, uint32_t zeros) {
    if constexpr (kIsMx) {
      return TinyBFloat16Pair(codes, pair);
    } else {
      return WidenNibbles<kFrom, kType>(codes, pair, OffsetInt4<kType>(zeros));
    }
  }

  CUTE_DEVICE static uint32_t AsFloat16(uint32_t codes, int pair, uint32_t zeros) {
    constexpr DataType kTo = DataType::kFloat16;
    if constexpr (Config::kBits == 4) {
      return WidenNibbles<kFrom, kTo>(codes, pair, OffsetInt4<kTo>(zeros));
    } else if constexpr (kFrom == DataType::kInt8) {
      return SubtractPairs<kTo>(
          OffsetIntegers<kTo, 0xFF, 0x80>(__byte_perm(codes, 0, 0x1100 + 0x2222 * pair)),
          OffsetIntegers<kTo, 0xFF, 0x80>(zeros));
    } else {
      return WidenPair<kFrom, kTo, 0>(codes >> 16 * pair);
    }
  }

  const Arguments& arguments_;
  const uint8_t* scale_columns_[kOwnColumns];
  uint32_t zero_columns_[kOwnColumns] = {};
  // By column, and then by half step.
  uint32_t scale_codes_[2 * kOwnColumns] = {};
  uint32_t zero_codes_[2 * kOwnColumns] = {};
  uint32_t scales_[2 * kOwnColumns] = {};  // Floats, or as PackScales leaves them.
  uint32_t zeros_[kOwnColumns] = {};       // Both half steps in a word.
  bool is_narrow_ = false;
};

}  // namespace kernelwire::cuda::hopper::grouped
