#pragma once

// Turns a lane's eight adjacent codes into four pairs of 16-bit weights. Integer instructions run
// at half rate and bound the kernel, so the common formats take just two of them for a pair.

#include <array>
#include <cstdint>

#include "kernels/common/half_pair.h"
#include "kernels/cuda/matmul/grouped/widen.cuh"
#include "kernels/cuda/matmul/portable/packed_panel.cuh"

namespace kernelwire::cuda::packed {

using Pairs = std::array<uint32_t, 4>;

template <DataType kType>
__device__ __forceinline__ uint32_t FmaPairs(uint32_t x, uint32_t y, uint32_t z = 0x80008000) {
  uint32_t result;
  if constexpr (kType == DataType::kBFloat16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  }
  return result;
}

// Exactly. `zeros` is Widener's. A NaN of E4M3 makes the first pair NaN, which gives the same sums.
template <DataType kFrom, DataType kTo>
__device__ __forceinline__ Pairs Widen(const Codes<BitsOf(kFrom)>& codes, uint32_t zeros) {
  using enum DataType;
  constexpr int kMantissaBits = kTo == kFloat16 ? 10 : 7;
  constexpr int kBias = kTo == kFloat16 ? 15 : 127;
  constexpr auto kPowerOfTwo = [](int exponent) -> uint32_t {
    return ((kBias + exponent) << kMantissaBits) * 0x10001U;
  };
  const uint32_t* words = codes.words;
  Pairs pairs;
  ForEachIndex<4>([&](int pair) {
    if constexpr (kFrom == kInt4) {
      // The codes become the last bits of a number so large that those count ones.
      uint32_t sums = __byte_perm(words[0], words[0] >> 4, 0x0400 + 0x0101 * pair);
      asm("lop3.b32 %0, %0, 0x000F000F, %1, 0x6A;"
          : "+r"(sums)
          : "r"(kPowerOfTwo(kMantissaBits) | 0x00080008));
      pairs[pair] = FmaPairs<kTo>(zeros, kPowerOfTwo(0) | 0x80008000, sums);
    } else if constexpr (kFrom == kFp4E2M1 || kFrom == kFp8E4M3) {
      // Each half gets a byte that has the code at its top, and the sign in all of the other byte.
      // A shift puts the exponent in place, and a power of two then corrects its bias.
      constexpr bool kIsNibble = kFrom == kFp4E2M1;
      constexpr int kShift = kMantissaBits - (kIsNibble ? 5 : 3);
      constexpr uint32_t kMask = (0x8000 | (kIsNibble ? 0x70 : 0x7F) << kShift) * 0x10001U;
      const uint32_t word = words[kIsNibble ? 0 : pair / 2];
      uint32_t halves;
      asm("prmt.b32 %0, %1, %2, %3;"
          : "=r"(halves)
          : "r"(word), "r"(word << 4),
            "r"(kIsNibble ? 0x80C4 + 0x1111 * pair : 0x9180 + 0x2222 * (pair % 2)));
      pairs[pair] =
          FmaPairs<kTo>(halves << kShift & kMask, kPowerOfTwo(kBias - (kIsNibble ? 1 : 7)));
    } else {
      pairs[pair] = grouped::Widener<kTo>::template Widen<kFrom>(words, pair, zeros);
    }
  });
  if constexpr (kFrom == kFp8E4M3) {
    // Only NaN's magnitude, all ones, carries into the sign.
    const auto carries = [](uint32_t word) { return (word & 0x7F7F7F7F) + 0x01010101; };
    if (((carries(words[0]) | carries(words[1])) & 0x80808080) != 0) pairs[0] = ~0U;
  }
  return pairs;
}

}  // namespace kernelwire::cuda::packed
