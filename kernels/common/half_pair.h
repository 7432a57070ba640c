#pragma once

// Converts two float16 or bfloat16 elements at once, on a GPU with its own instructions. They agree
// with Encode and Decode except in the sign and payload of a NaN.

#include <bit>
#include <cstdint>

#include "base/element.h"

namespace kernelwire {

template <DataType kType>
KW_HOST_DEVICE void DecodePair(uint32_t pair, float& low, float& high) {
  static_assert(IsHalf(kType));
  if constexpr (kType == DataType::kBFloat16) {
    low = std::bit_cast<float>(pair << 16);
    high = std::bit_cast<float>(pair & 0xFFFF0000);
  } else {
#ifdef __CUDA_ARCH__
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high)
        : "r"(pair));
#else
    low = Float16Format::Decode(pair & 0xFFFF);
    high = Float16Format::Decode(pair >> 16);
#endif
  }
}

template <DataType kType>
KW_HOST_DEVICE uint32_t EncodePair(float low, float high) {
  static_assert(IsHalf(kType));
#ifdef __CUDA_ARCH__
  uint32_t pair = 0;
  if constexpr (kType == DataType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return static_cast<uint32_t>(Encode(kType, low) | Encode(kType, high) << 16);
#endif
}

}  // namespace kernelwire
