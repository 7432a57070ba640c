#pragma once

// Turns a thread's quantized weights into the tensor cores' A operand. Each weight is rounded once,
// to a's type.

#include <cstdint>

#include "kernels/cuda/hopper/widen_word.cuh"
#include "kernels/cuda/matmul/grouped/hopper/config.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"

namespace kernelwire::cuda::hopper::grouped {

// A quad shares its columns' scales and zero points. Each lane fetches those of a few half steps,
// straight from global memory, while the quad works with the ones before. A half step lies within
// one block.
template <typename Config>
class Dequantizer {
  static constexpr DataType kType = Config::kType;
  static constexpr DataType kFrom = Config::kWeightType;
  static constexpr bool kIsInteger = kFrom == DataType::kInt4 || kFrom == DataType::kInt8;
  static constexpr bool kIsMx = kFrom == DataType::kFp4E2M1;
  static constexpr int kOwnColumns = 2 * Config::kSlabs;
  // A word holds the factors of a step of 4-bit weights, or of half a step of 8-bit ones.
  static constexpr int kWordFactors = 8 / Config::kBits;
  static constexpr int kStepWords = 2 / kWordFactors;
  // What a lane has of each column. Two words halve the number of fetches, where registers allow.
  static constexpr int kOwnWords =
      (Config::kIsTall ? kFrom == DataType::kInt8 : kFrom != DataType::kInt4) ? 2 : 1;
  static constexpr int kOwnFactors = kOwnWords * kWordFactors;
  static constexpr int kFetchSteps = 2 * kOwnFactors;

  // Holds any weight before it is scaled.
  static constexpr DataType kExactType = Config::kBits == 4 ? kType : DataType::kFloat16;
  using Widener = WordWidener<kFrom, kExactType>;

 public:
  // The operand is so many times too small.
  static constexpr float kDivisor = Widener::kDivisor;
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

  // Before each stage of rows.
  CUTE_DEVICE void Advance(uint32_t step) {
    if (step % kFetchSteps != 0) return;
    if constexpr (Config::kBits == 4) {
      PackScales();
      if (HasZeroPoints()) PackZeroPoints(step);
    } else {
      ForEachIndex<kOwnColumns * kOwnWords>([&](int i) {
        scales_[i] = scale_codes_[i];
        zeros_[i] = zero_codes_[i];
      });
      VisitDecoder(arguments_.scales.type, [&](auto decode) {
        for (uint32_t& scale : scales_) scale = __float_as_uint(decode(scale));
      });
    }
    Fetch(step + kFetchSteps);
  }

  // `codes` are a step of one slab as ldmatrix loads it: words alternate between the two halves.
  template <bool kIsNarrow>
  CUTE_DEVICE void Widen(const uint32_t (&codes)[Config::kBits], uint32_t step, int slab,
                         RegisterTile<kType, kStepK>& operand) const {
    ForEachIndex<2>([&](int half) {
      uint32_t scales[kStepWords];
      uint32_t zeros[kStepWords];
      ForEachIndex<kStepWords>([&](int i) {
        const uint32_t word = step * kStepWords + i;
        const auto of_quad = [&](const uint32_t* words) {
          return __shfl_sync(~0U, words[(2 * slab + half) * kOwnWords + word % kOwnWords],
                             word / kOwnWords % 4, 4);
        };
        scales[i] = of_quad(scales_);
        zeros[i] = kIsInteger ? of_quad(zeros_) : 0;
      });
      ForEachIndex<Config::kBits / 2>([&](int word) {
        const int block = word * 4 / Config::kBits;
        const uint32_t zero = Twice(zeros[block / kWordFactors], block % kWordFactors);
        uint32_t pairs[Widener::kPairs];
        Unscaled<kIsNarrow>(codes[2 * word + half], zero, pairs);
        ForEachIndex<Widener::kPairs>([&](int i) {
          operand.words[2 * (word * Widener::kPairs + i) + half] =
              Scaled<kIsNarrow>(pairs[i], scales[block / kWordFactors], block);
        });
      });
    });
  }

 private:
  CUTE_DEVICE bool HasZeroPoints() const {
    return kIsInteger && arguments_.zero_points.data != nullptr;
  }

  // Calls visit(i, column, block) for this lane's factors, of which the quad's first is at `step`.
  template <typename Visit>
  CUTE_DEVICE void ForEachFactor(const FactorTable& table, uint32_t step, Visit visit) const {
    ForEachIndex<kOwnColumns * kOwnFactors>([&](int i) {
      const uint32_t half_step =
          min(2 * step + Lane() % 4 * kOwnFactors + i % kOwnFactors, arguments_.last_half_step);
      visit(i, i / kOwnFactors, kIsMx ? half_step : table.BlockOf(half_step));
    });
  }

  template <typename Visit>
  CUTE_DEVICE void ForEachZeroPoint(uint32_t step, Visit visit) const {
    ForEachFactor(arguments_.zero_points, step, [&](int i, int column, uint32_t block) {
      visit(i, zero_columns_[column] + block * arguments_.zero_points.block_stride);
    });
  }

  CUTE_DEVICE void Fetch(uint32_t step) {
    const FactorTable& table = arguments_.scales;
    const auto fetch = [&](auto load) {
      ForEachFactor(table, step, [&](int i, int column, uint32_t block) {
        scale_codes_[i] = load(scale_columns_[column] + uint64_t{block} * table.block_stride);
      });
    };
    if (kIsMx && table.has_byte_pairs) {
      ForEachFactor(table, step, [&](int i, int column, uint32_t block) {
        if (i % 2 == 0) scale_codes_[i] = FetchBytes<2>(scale_columns_[column] + (block & ~1U));
      });
    } else if (kIsMx || (Config::kBits == 8 && table.type == DataType::kFp8E8M0)) {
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

  // Gives each of a step's two codes half of a word. A narrow E8M0 scale also makes up for the
  // 2^-126 by which Unscaled is off, and so must be under 2.
  CUTE_DEVICE void PackScales() {
    const uint32_t selector = kIsMx && arguments_.scales.has_byte_pairs ? 0x2120 : 0x5410;
    uint32_t any = 0;
    ForEachIndex<kOwnColumns * kOwnWords>([&](int i) {
      any |= scales_[i] = __byte_perm(scale_codes_[2 * i], scale_codes_[2 * i + 1], selector);
    });
    if constexpr (!kIsMx) {
      is_narrow_ = arguments_.scales.type == kType;
    } else if constexpr (kMayBeNarrow) {
      is_narrow_ = __all_sync(~0U, (any & 0x00800080) == 0);
      if (!is_narrow_) return;
      for (uint32_t& scale : scales_) scale = scale * 128 + 0x3F003F00;
    }
  }

  // Likewise, as numbers of a's type.
  CUTE_DEVICE void PackZeroPoints(uint32_t step) {
    ForEachZeroPoint(step, [&](int i, uint32_t index) { zero_codes_[i] >>= index % 2 * 4; });
    ForEachIndex<kOwnColumns>([&](int i) {
      const uint32_t codes = __byte_perm(zero_codes_[2 * i], zero_codes_[2 * i + 1], 0x5410);
      zeros_[i] = WidenNibbles<kFrom, kType>(codes, 0, OffsetInt4<kType>(0));
    });
  }

  template <bool kIsNarrow>
  CUTE_DEVICE static uint32_t Scaled(uint32_t pair, uint32_t scales, int block) {
    if (kIsNarrow) return MultiplyPairs<kType>(pair, Twice(scales, block));
    const float scale = WideScale(scales, block);
    float low, high;
    DecodePair<kExactType>(pair, low, high);
    return EncodePair<kType>(low * scale, high * scale);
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

  // What a scale multiplies.
  template <bool kIsNarrow>
  CUTE_DEVICE static void Unscaled(uint32_t codes, uint32_t zero, uint32_t* pairs) {
    if constexpr (kIsMx && kIsNarrow) {
      ForEachIndex<4>([&](int i) { pairs[i] = TinyBFloat16Pair(codes, i); });
    } else if constexpr (kFrom == DataType::kInt4) {
      Widener(zero).Widen(codes, pairs);
    } else if constexpr (kFrom == DataType::kInt8) {
      const auto offset = OffsetIntegers<kExactType, 0xFF, 0x80>;
      ForEachIndex<2>([&](int i) {
        pairs[i] = SubtractPairs<kExactType>(offset(__byte_perm(codes, 0, 0x1100 + 0x2222 * i)),
                                             offset(zero));
      });
    } else {
      Widener().Widen(codes, pairs);
    }
  }

  const Arguments& arguments_;
  const uint8_t* scale_columns_[kOwnColumns];
  uint32_t zero_columns_[kOwnColumns] = {};
  // By column, and then by half step.
  uint32_t scale_codes_[kOwnColumns * kOwnFactors] = {};
  uint32_t zero_codes_[kOwnColumns * kOwnFactors] = {};
  uint32_t scales_[kOwnColumns * kOwnWords] = {};  // Floats, or as PackScales leaves them.
  uint32_t zeros_[kOwnColumns * kOwnWords] = {};
  bool is_narrow_ = false;
};

}  // namespace kernelwire::cuda::hopper::grouped
