#pragma once

#include <cstdint>

#include "kernels/cuda/hopper/widen_pair.cuh"
#include "kernels/cuda/matmul/hopper/skinny/config.cuh"

namespace kernelwire::cuda::hopper {

// A lane's 16 bytes of one column, and their scale, on the way from memory to the tensor cores.
template <typename Format>
class WeightFragment {
 public:
  // Starts to load the codes. Each weight is read once, so it should not push a out of L1. The
  // warp's load covers only half a line of each column, so L2 fetches its neighbours' bytes too.
  CUTE_DEVICE void FetchCodes(const uint8_t* from, bool wanted) {
    codes_ = {};
    if (!wanted) return;
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(codes_.x), "=r"(codes_.y), "=r"(codes_.z), "=r"(codes_.w)
                 : "l"(from));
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

  // The eight weights that meet a's vector number `vector`.
  CUTE_DEVICE uint4 Widen(int vector, const Format::Widener& widener) const {
    uint4 pairs = widener.WidenVector(codes_, vector);
    if constexpr (Format::kScaling == Scaling::kWeights) {
      const uint32_t scales = EncodePair<Format::kType>(scale(), scale());
      for (uint32_t* pair : {&pairs.x, &pairs.y, &pairs.z, &pairs.w})
        *pair = MultiplyPairs<Format::kType>(*pair, scales);
    }
    return pairs;
  }

 private:
  uint4 codes_;
  uint32_t scale_;
};

}  // namespace kernelwire::cuda::hopper
