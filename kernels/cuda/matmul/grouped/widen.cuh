#pragma once

// Turns two adjacent quantized weights into two numbers of a 16-bit type, exactly. Unlike Hopper's
// widen_pair.cuh it keeps to the instructions of sm_80, where all arithmetic on pairs is an FMA.

#include <cstdint>

#include "kernels/common/half_pair.h"

namespace kernelwire::cuda::grouped {

template <DataType kType>
class Widener {
 public:
  // What Widen takes as `zeros`, for integer weights of kBits with this zero point.
  template <int kBits>
  __device__ __forceinline__ static uint32_t Zeros(int zero_point) {
    const auto number = static_cast<float>(zero_point + (kBits == 4 ? kLarge + 8 : 0));
    return EncodePair<kType>(number, number);
  }

  // Elements 2 * pair and 2 * pair + 1 of `words`.
  template <DataType kFrom>
  __device__ __forceinline__ static uint32_t Widen(const uint32_t* words, int pair,
                                                   uint32_t zeros) {
    using enum DataType;
    if constexpr (BitsOf(kFrom) == 4) {
      // Each code is in the lowest nibble of its half.
      const uint32_t codes = __byte_perm(words[0], words[0] >> 4, 0x0400 + 0x0101 * pair);
      // Flipping an integer's sign turns it into an offset of 8.
      return kFrom == kInt4 ? Subtract(PlusLarge(codes, 0xF) ^ Both(0x8), zeros) : FromE2M1(codes);
    } else if constexpr (kFrom == kInt8) {
      // The low seven bits, less 128 for the sign.
      const uint32_t codes = __byte_perm(words[pair / 2], 0, 0x4140 + 0x0202 * (pair % 2));
      return Subtract(Subtract(PlusLarge(codes, 0x7F), PlusLarge(codes, 0x80)), zeros);
    } else if constexpr (BitsOf(kFrom) == 8) {
      // Each code is in the upper byte of its half.
      const uint32_t codes = __byte_perm(words[pair / 2], 0, 0x1404 + 0x2020 * (pair % 2));
      return kFrom == kFp8E4M3 ? FromE4M3(codes) : FromE5M2(codes);
    } else {
      // Changes no number. Without it, ptxas gathers an MMA's four registers anew for every use.
      return Fma(words[pair], PowerOfTwo(0), 0);
    }
  }

 private:
  static constexpr int kMantissaBits = kType == DataType::kFloat16 ? 10 : 7;
  static constexpr int kBias = kType == DataType::kFloat16 ? 15 : 127;
  // The number whose last bit counts ones.
  static constexpr int kLarge = 1 << kMantissaBits;
  static constexpr uint32_t kSigns = 0x80008000;

  __device__ __forceinline__ static constexpr uint32_t Both(uint32_t half) {
    return half * 0x10001;
  }
  __device__ __forceinline__ static constexpr uint32_t PowerOfTwo(int exponent) {
    return Both((kBias + exponent) << kMantissaBits);
  }

  __device__ __forceinline__ static uint32_t Fma(uint32_t x, uint32_t y, uint32_t z) {
    if constexpr (kType == DataType::kFloat16) {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    } else {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    }
    return x;
  }
  __device__ __forceinline__ static uint32_t Subtract(uint32_t x, uint32_t y) {
    return Fma(y, PowerOfTwo(0) | kSigns, x);
  }

  // kLarge, plus the integer under `mask` in each half.
  __device__ __forceinline__ static uint32_t PlusLarge(uint32_t codes, uint32_t mask) {
    return (codes & Both(mask)) | PowerOfTwo(kMantissaBits);
  }

  // A narrow float's bits go to the sign, the bottom of the exponent and the top of the mantissa. A
  // power of two then corrects the exponent's bias, subnormals included.
  __device__ __forceinline__ static uint32_t Rebias(uint32_t bits, int own_bias) {
    return Fma(bits, PowerOfTwo(kBias - own_bias), 0);
  }

  __device__ __forceinline__ static uint32_t FromE2M1(uint32_t codes) {
    constexpr int kShift = kMantissaBits - 1;
    const uint32_t nibbles = codes & Both(0xF);
    return Rebias((nibbles << kShift | nibbles << 12) & (Both(0x7 << kShift) | kSigns), 1);
  }

  __device__ __forceinline__ static uint32_t FromE4M3(uint32_t codes) {
    constexpr int kShift = 11 - kMantissaBits;
    const uint32_t magnitudes = codes & ~kSigns;
    // Only NaN's magnitude, all ones, carries into the sign. It gets the rest of the exponent too.
    const uint32_t nans = (magnitudes + Both(0x0100)) & kSigns;
    return Rebias((codes & kSigns) | magnitudes >> kShift | (nans - (nans >> kShift)), 7);
  }

  // E5M2 is the upper byte of a float16.
  __device__ __forceinline__ static uint32_t FromE5M2(uint32_t codes) {
    if constexpr (kType == DataType::kFloat16) {
      return codes;
    } else {
      float low = 0;
      float high = 0;
      DecodePair<DataType::kFloat16>(codes, low, high);
      return EncodePair<kType>(low, high);
    }
  }
};

}  // namespace kernelwire::cuda::grouped
