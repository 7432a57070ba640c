#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "base/portable.h"

namespace kernelwire {

inline constexpr int kMaxRank = 9;

// Numbered as on the wire.
enum class DataType : uint8_t {
  kUnset = 0,
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kUint8,
  kInt8,
  kInt32,
  kInt64,
  kBool,
  kFp8E4M3,
  kFp8E5M2,
  kFp8E8M0,
  kFp6E2M3,
  kFp6E3M2,
  kFp4E2M1,
  kInt4,
};

inline constexpr int kDataTypeCount = 16;

KW_HOST_DEVICE constexpr int BitsOf(DataType type) {
  using enum DataType;
  switch (type) {
    case kUnset:
      return 0;
    case kFp4E2M1:
    case kInt4:
      return 4;
    case kFp6E2M3:
    case kFp6E3M2:
      return 6;
    case kFloat16:
    case kBFloat16:
      return 16;
    case kFloat32:
    case kInt32:
      return 32;
    case kFloat64:
    case kInt64:
      return 64;
    default:
      return 8;
  }
}

// The bytes that `count` contiguous elements occupy.
KW_HOST_DEVICE constexpr int64_t BytesOf(DataType type, int64_t count) {
  return count / 8 * BitsOf(type) + CeilDiv(count % 8 * BitsOf(type), 8);
}

KW_HOST_DEVICE constexpr bool IsInteger(DataType type) {
  return (type >= DataType::kUint8 && type <= DataType::kInt64) || type == DataType::kInt4;
}

KW_HOST_DEVICE constexpr bool IsFloat(DataType type) {
  return type != DataType::kUnset && type != DataType::kBool && !IsInteger(type);
}

// Float16 or bfloat16.
KW_HOST_DEVICE constexpr bool IsHalf(DataType type) { return BitsOf(type) == 16; }

KW_HOST_DEVICE constexpr bool IsOcpFp8(DataType type) {
  return type == DataType::kFp8E4M3 || type == DataType::kFp8E5M2;
}

KW_HOST_DEVICE constexpr bool IsSubByte(DataType type) { return BitsOf(type) % 8 != 0; }

constexpr std::string_view NameOf(DataType type) {
  constexpr std::array<std::string_view, kDataTypeCount + 1> kNames = {
      "unset",    "float32",  "float16",  "bfloat16", "float64",  "uint8",
      "int8",     "int32",    "int64",    "bool",     "fp8_e4m3", "fp8_e5m2",
      "fp8_e8m0", "fp6_e2m3", "fp6_e3m2", "fp4_e2m1", "int4"};
  const auto index = static_cast<size_t>(type);
  return index < kNames.size() ? kNames[index] : "invalid";
}

template <typename Sink>
void AbslStringify(Sink& sink, DataType type) {
  sink.Append(NameOf(type));
}

}  // namespace kernelwire
