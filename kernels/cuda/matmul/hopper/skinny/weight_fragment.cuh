#pragma once

#include <cstdint>

#include "kernels/cuda/hopper/widen_pair.cuh"
#include "kernels/cuda/matmul/hopper/skinny/config.cuh"

namespace kernelwire::cuda::hopper {

// A lane's 16 bytes of one column, and their scale, on the way from memory to the tensor cores.
template <typename Format>
class WeightFragment {
 public:
  // Starts to load the codes. Where the warp's load covers only half a line of each column, L2
  // fetches the neighbouring warps' bytes with it.
  template <bool kWholeLines>
  CUTE_DEVICE void FetchCodes(const uint8_t* from, bool wanted) {
    codes_ = {};
    if (!wanted) return;
    // Each weight is read once, so it should not push a out of L1.
    if constexpr (kWholeLines) {
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(codes_.x), "=r"(codes_.y), "=r"(codes_.z), "=r"(codes_.w)
                   : "l"(from));
    } else {
      asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(codes_.x), "=r"(codes_.y), "=r"(codes_.z), "=r"(codes_.w)
                   : "l"(from));
    }
  }

  template <typename Code>
  CUTE_DEVICE void FetchScale(const uint8_t* from) {
    scale_ = *reinterpret_cast<const Code*>(from);
  }
  // Turns what FetchScale loaded into float32.
  template <typename Decode>
  CUTE_DEVICE void DecodeScale(Decode decode) {
    scale_ = __float_as_uint(decode(scale_));
  }
  CUTE_DEVICE float scale() const { return __uint_as_float(scale_); }

  // What Widen subtracts for a zero point with this code in its lowest nibble.
  CUTE_DEVICE static uint32_t Zeros(uint32_t code) { return OffsetIntegers(code * 0x10001); }

  // The eight weights that meet a's vector number `vector`, in the order of Arrange.
  CUTE_DEVICE uint4 Widen(int vector, uint32_t zeros) const {
    const uint32_t words[] = {codes_.x, codes_.y, codes_.z, codes_.w};
    if constexpr (Format::kVectors == 1) {
      return codes_;
    } else if constexpr (Format::kVectors == 2) {
      constexpr DataType kFrom = Format::kWeightType;
      const uint32_t low = words[2 * vector];
      const uint32_t high = words[2 * vector + 1];
      return {WidenPair<kFrom, Format::kType, 0>(low), WidenPair<kFrom, Format::kType, 2>(low),
              WidenPair<kFrom, Format::kType, 0>(high), WidenPair<kFrom, Format::kType, 2>(high)};
    } else {
      const auto pair = [&](int nibble) { return WidenNibbles(words[vector], nibble, zeros); };
      return {pair(0), pair(1), pair(2), pair(3)};
    }
  }

  // Nibbles widen fastest as i and i + 4, so a's elements are paired up in the same way.
  CUTE_DEVICE static uint4 Arrange(uint4 a) {
    if constexpr (Format::kVectors == 4) {
      a = {__byte_perm(a.x, a.z, 0x5410), __byte_perm(a.x, a.z, 0x7632),
           __byte_perm(a.y, a.w, 0x5410), __byte_perm(a.y, a.w, 0x7632)};
    }
    return a;
  }

 private:
  static constexpr bool kIsFloat16 = Format::kType == DataType::kFloat16;

  // Nibble `index` of each half of `codes`.
  CUTE_DEVICE uint32_t WidenNibbles(uint32_t codes, int index, uint32_t zeros) const {
    uint32_t pair;
    if constexpr (Format::kWeightType == DataType::kInt4) {
      pair = Subtract(OffsetIntegers(codes >> 4 * index), zeros);
    } else {
      // E2M1's bits go to the sign, the bottom of the exponent and the top of the mantissa. A power
      // of two, 2^14 or 2^126, then corrects the exponent's bias, subnormals included.
      constexpr int kMantissaTop = kIsFloat16 ? 9 : 6;
      const int left = kMantissaTop - 4 * index;
      const uint32_t magnitudes = left >= 0 ? codes << left : codes >> -left;
      pair = (magnitudes & 0x00070007 << kMantissaTop) | (codes << (12 - 4 * index) & 0x80008000);
      pair = Multiply(pair, kIsFloat16 ? 0x74007400 : 0x7E807E80);
    }
    return Format::kScaling == Scaling::kWeights
               ? Multiply(pair, EncodePair<Format::kType>(scale(), scale()))
               : pair;
  }

  // Two INT4 codes, in the low nibbles of the halves, as their values plus a constant: each becomes
  // the last bits of a number so large that those count ones.
  CUTE_DEVICE static uint32_t OffsetIntegers(uint32_t codes) {
    constexpr uint32_t kLarge = kIsFloat16 ? 0x64006400 : 0x43004300;
    uint32_t pair;  // (codes & mask) ^ constant, which also turns the sign into an offset of 8.
    asm("lop3.b32 %0, %1, 0x000F000F, %2, 0x6A;" : "=r"(pair) : "r"(codes), "n"(kLarge | 0x80008));
    return pair;
  }

  CUTE_DEVICE static uint32_t Subtract(uint32_t x, uint32_t y) {
    if constexpr (kIsFloat16) {
      asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    } else {
      asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    }
    return x;
  }

  CUTE_DEVICE static uint32_t Multiply(uint32_t x, uint32_t y) {
    if constexpr (kIsFloat16) {
      asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    } else {
      asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    }
    return x;
  }

  uint4 codes_;
  uint32_t scale_;
};

}  // namespace kernelwire::cuda::hopper
