#pragma once

// Single numbers whose type is known only at run time. These are far shorter than base/element.h's,
// which take every type, and have no branches, so that many loads can be in flight at once.

#include <algorithm>
#include <cstdint>
#include <cute/config.hpp>

#include "kernels/common/half_pair.h"
#include "kernels/cuda/hopper/widen_pair.cuh"
#include "kernels/cuda/matmul/hopper/linear.h"

namespace kernelwire::cuda::hopper {

CUTE_DEVICE float DecodeFloat16(uint32_t code) {
  float number, unused;
  DecodePair<DataType::kFloat16>(code, number, unused);
  return number;
}

// Where scales or zero points lie. Strides count bytes, but for INT4 nibbles.
struct Table {
  static Table Of(const BlockTable& table) {
    const int unit = std::max(BitsOf(table.type) / 8, 1);
    return {static_cast<const uint8_t*>(table.data),
            static_cast<uint32_t>(unit * table.column_stride),
            static_cast<uint32_t>(unit * table.block_stride), table.column_shift};
  }

  const uint8_t* data;
  uint32_t column_stride;
  uint32_t block_stride;
  int32_t column_shift;
};

// Calls visit(decode), where decode(code) is the scale of that type in the lowest bits of `code`.
// Without a type all are 1.
template <typename Visit>
CUTE_DEVICE void VisitDecoder(DataType type, Visit visit) {
  if (type == DataType::kBFloat16) {
    visit([](uint32_t code) { return __uint_as_float(code << 16); });
  } else if (type == DataType::kFloat16) {
    visit([](uint32_t code) { return DecodeFloat16(code); });
  } else if (type == DataType::kFp8E8M0) {
    // The ends of its range are a subnormal and NaN, which both need the mantissa's first bit.
    visit([](uint32_t code) {
      return __uint_as_float((code & 0xFF) << 23 | ((code + 1 & 0xFE) == 0) << 22);
    });
  } else if (type == DataType::kFp8E4M3) {
    visit([](uint32_t code) {
      return DecodeFloat16(WidenPair<DataType::kFp8E4M3, DataType::kFloat16, 0>(code));
    });
  } else if (type == DataType::kUnset) {
    visit([](uint32_t) { return 1.0F; });
  }
}

// Starts to load a code. L2 fetches its neighbours too.
template <int kBytes>
CUTE_DEVICE uint32_t FetchBytes(const uint8_t* from) {
  uint32_t code;
  if constexpr (kBytes == 1) {
    asm volatile("ld.global.L2::256B.u8 %0, [%1];" : "=r"(code) : "l"(from));
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.global.L2::256B.u16 %0, [%1];" : "=r"(code) : "l"(from));
  } else {
    asm volatile("ld.global.L2::256B.u32 %0, [%1];" : "=r"(code) : "l"(from));
  }
  return code;
}

CUTE_DEVICE uint32_t FetchCode(const Rows& rows, int64_t index) {
  uint32_t code;
  const bool wide = rows.type == DataType::kFloat32;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; @!p ld.global.u16 %0, "
      "[%1]; }"
      : "=r"(code)
      : "l"(static_cast<const uint16_t*>(rows.data) + (index << wide)), "r"(uint32_t{wide}));
  return code;
}

CUTE_DEVICE float Decode(const Rows& rows, uint32_t code) {
  const float shifted = __uint_as_float(code << (rows.type == DataType::kBFloat16 ? 16 : 0));
  return rows.type == DataType::kFloat16 ? DecodeFloat16(code) : shifted;
}

CUTE_DEVICE void StoreNumber(const Rows& rows, int64_t index, float number) {
  const bool wide = rows.type == DataType::kFloat32;
  const uint32_t narrow = rows.type == DataType::kFloat16
                              ? EncodePair<DataType::kFloat16>(number, 0)
                              : EncodePair<DataType::kBFloat16>(number, 0);
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.f32 [%0], %1; @!p st.global.u16 [%0], "
      "%2; }"
      :
      : "l"(static_cast<uint16_t*>(rows.data) + (index << wide)), "f"(number), "r"(narrow),
        "r"(uint32_t{wide})
      : "memory");
}

}  // namespace kernelwire::cuda::hopper
