#pragma once

#include <cstdint>
#include <cute/config.hpp>

#include "kernels/common/half_pair.h"

namespace kernelwire::cuda::hopper {

// Two FP8 numbers, bytes kFirst and kFirst + 1 of `codes`, as two of a 16-bit type, exactly.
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
