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
  CUTE_DEVICE static uint32_t Zeros(uint32_t code) {
    return OffsetInt4<Format::kType>(code * 0x10001);
  }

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
      const auto pair = [&](int nibble) { return ScaledNibbles(words[vector], nibble, zeros); };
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
  CUTE_DEVICE uint32_t ScaledNibbles(uint32_t codes, int index, uint32_t zeros) const {
    const uint32_t pair = WidenNibbles<Format::kWeightType, Format::kType>(codes, index, zeros);
    return Format::kScaling == Scaling::kWeights
               ? MultiplyPairs<Format::kType>(pair, EncodePair<Format::kType>(scale(), scale()))
               : pair;
  }

  uint4 codes_;
  uint32_t scale_;
};

}  // namespace kernelwire::cuda::hopper
