#pragma once

// Turns two quantized weights into two numbers of a 16-bit type, exactly, in one register.

#include <cstdint>
#include <cute/config.hpp>

#include "kernels/common/half_pair.h"

namespace kernelwire::cuda::hopper {

template <DataType kType>
CUTE_DEVICE uint32_t SubtractPairs(uint32_t x, uint32_t y) {
  if constexpr (kType == DataType::kFloat16) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  } else {
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  }
  return x;
}

template <DataType kType>
CUTE_DEVICE uint32_t MultiplyPairs(uint32_t x, uint32_t y) {
  if constexpr (kType == DataType::kFloat16) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  } else {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  }
  return x;
}

template <DataType kType>
CUTE_DEVICE uint32_t MultiplyAddPairs(uint32_t x, uint32_t y, uint32_t z) {
  if constexpr (kType == DataType::kFloat16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  }
  return x;
}

// Half `index` of a pair, twice. The instruction that uses the result does this for free.
CUTE_DEVICE uint32_t Twice(uint32_t pair, int index) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[index]));
  return pair;
}

// The bits of each half of `codes` under kMask, flipped by kFlip, plus a constant: they become the
// last bits of a number so large that those count ones. The constant cancels in a difference.
template <DataType kType, uint32_t kMask, uint32_t kFlip = 0>
CUTE_DEVICE uint32_t OffsetIntegers(uint32_t codes) {
  constexpr uint32_t kLarge = kType == DataType::kFloat16 ? 0x6400 : 0x4300;
  uint32_t pair;  // (codes & mask) ^ constant.
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;"
      : "=r"(pair)
      : "r"(codes), "n"(kMask * 0x10001), "n"((kLarge | kFlip) * 0x10001));
  return pair;
}

// Of INT4 codes in the low nibbles of the halves. Flipping the sign turns it into an offset of 8.
template <DataType kType>
CUTE_DEVICE uint32_t OffsetInt4(uint32_t codes) {
  return OffsetIntegers<kType, 0xF, 0x8>(codes);
}

inline constexpr int kTinyExponent = 126;
inline constexpr uint32_t kTinyFactors = (127 + kTinyExponent) * 0x00800080U;  // A pair of 2^126.

// Nibble `pair` of each half of `codes`, as bfloat16s that are 2^kTinyExponent times too small.
// E2M1's bits go to the sign, the bottom of the exponent and the top of the mantissa. One selection
// moves two nibbles' magnitudes that far from their signs.
CUTE_DEVICE uint32_t TinyBFloat16Pair(uint32_t codes, int pair) {
  uint32_t spread;
  asm("lop3.b32 %0, %1, %2, 0x88008800, 0xE4;"
      : "=r"(spread)
      : "r"(pair < 2 ? codes << 8 : codes), "r"(pair < 2 ? codes << 2 : codes >> 6));
  return (pair % 2 == 0 ? spread << 4 : spread) & 0x81C081C0;
}

// Nibble `index` of each half of `codes`. INT4 has `zeros`, a result of OffsetInt4, taken off.
template <DataType kFrom, DataType kTo>
CUTE_DEVICE uint32_t WidenNibbles(uint32_t codes, int index, uint32_t zeros) {
  if constexpr (kFrom == DataType::kInt4) {
    return SubtractPairs<kTo>(OffsetInt4<kTo>(codes >> 4 * index), zeros);
  } else if constexpr (kTo == DataType::kBFloat16) {
    return MultiplyPairs<kTo>(TinyBFloat16Pair(codes, index), kTinyFactors);
  } else {
    // Likewise in float16, where 2^14 corrects the exponent's bias.
    const int left = 9 - 4 * index;
    const uint32_t magnitudes = left >= 0 ? codes << left : codes >> -left;
    const uint32_t pair = (magnitudes & 0x0E000E00) | (codes << (12 - 4 * index) & 0x80008000);
    return MultiplyPairs<kTo>(pair, 0x74007400);
  }
}

// FP8 numbers, bytes kFirst and kFirst + 1 of `codes`.
template <DataType kFrom, DataType kTo, int kFirst>
CUTE_DEVICE uint32_t WidenPair(uint32_t codes) {
  uint32_t pair;
  if constexpr (kFrom == DataType::kFp8E4M3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(pair)
        : "h"(static_cast<uint16_t>(codes >> 8 * kFirst)));
  } else {
    pair = __byte_perm(codes, 0, 0x1404 + 0x1010 * kFirst);  // E5M2 is the upper byte of a float16.
  }
  if constexpr (kTo == DataType::kFloat16) return pair;
  float low, high;
  DecodePair<DataType::kFloat16>(pair, low, high);
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

}  // namespace kernelwire::cuda::hopper
