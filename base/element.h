#pragma once

// Reads and writes single elements of any data type, on the host and in kernels. These switch on
// the type at run time: inner loops over one known type should use the formats directly.

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/data_type.h"
#include "base/narrow_float.h"

namespace kernelwire {

// The bits of element `index`. `data` is aligned to its type.
KW_HOST_DEVICE uint64_t LoadCode(const void* data, DataType type, int64_t index) {
  const auto* bytes = static_cast<const uint8_t*>(data);
  switch (const int bits = BitsOf(type)) {
    case 8:
      return bytes[index];
    case 16:
      return static_cast<const uint16_t*>(data)[index];
    case 32:
      return static_cast<const uint32_t*>(data)[index];
    case 64:
      return static_cast<const uint64_t*>(data)[index];
    default: {
      const int64_t first = index * bits / 8;
      const int shift = static_cast<int>(index * bits % 8);
      const uint32_t window = bytes[first] | (shift + bits > 8 ? bytes[first + 1] << 8 : 0);
      return (window >> shift) & ((1U << bits) - 1);
    }
  }
}

// Elements narrower than a byte share bytes, so adjacent ones must not be stored concurrently.
KW_HOST_DEVICE void StoreCode(void* data, DataType type, int64_t index, uint64_t code) {
  auto* bytes = static_cast<uint8_t*>(data);
  switch (const int bits = BitsOf(type)) {
    case 8:
      bytes[index] = static_cast<uint8_t>(code);
      return;
    case 16:
      static_cast<uint16_t*>(data)[index] = static_cast<uint16_t>(code);
      return;
    case 32:
      static_cast<uint32_t*>(data)[index] = static_cast<uint32_t>(code);
      return;
    case 64:
      static_cast<uint64_t*>(data)[index] = code;
      return;
    default: {
      const int64_t first = index * bits / 8;
      const int shift = static_cast<int>(index * bits % 8);
      const uint32_t mask = ((1U << bits) - 1) << shift;
      const uint32_t field = static_cast<uint32_t>(code << shift) & mask;
      bytes[first] = static_cast<uint8_t>((bytes[first] & ~mask) | field);
      if (shift + bits > 8) {
        bytes[first + 1] = static_cast<uint8_t>((bytes[first + 1] & ~(mask >> 8)) | field >> 8);
      }
    }
  }
}

// As static_cast, but defined for every input: floats saturate as integers, and NaN becomes 0.
template <typename To, typename From>
KW_HOST_DEVICE To ConvertNumber(From value) {
  if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (value > static_cast<From>(Limits::min())) return static_cast<To>(value);
    return value <= 0 ? Limits::min() : 0;
  } else {
    return static_cast<To>(value);
  }
}

// Number is float, double or int64_t.
template <typename Number>
KW_HOST_DEVICE Number Decode(DataType type, uint64_t code) {
  using enum DataType;
  const auto low = static_cast<uint32_t>(code);
  switch (type) {
    case kFloat32:
      return ConvertNumber<Number>(std::bit_cast<float>(low));
    case kFloat64:
      return ConvertNumber<Number>(std::bit_cast<double>(code));
    case kFloat16:
      return ConvertNumber<Number>(Float16Format::Decode(low));
    case kBFloat16:
      return ConvertNumber<Number>(std::bit_cast<float>(low << 16));
    case kFp8E4M3:
      return ConvertNumber<Number>(E4M3Format::Decode(low));
    case kFp8E5M2:
      return ConvertNumber<Number>(E5M2Format::Decode(low));
    case kFp8E8M0:
      return ConvertNumber<Number>(E8M0Format::Decode(low));
    case kFp6E2M3:
      return ConvertNumber<Number>(E2M3Format::Decode(low));
    case kFp6E3M2:
      return ConvertNumber<Number>(E3M2Format::Decode(low));
    case kFp4E2M1:
      return ConvertNumber<Number>(E2M1Format::Decode(low));
    case kInt4:
      return static_cast<Number>(static_cast<int32_t>(low << 28) >> 28);
    case kInt8:
      return static_cast<Number>(static_cast<int32_t>(low << 24) >> 24);
    case kInt32:
      return static_cast<Number>(static_cast<int32_t>(low));
    case kBool:
      return static_cast<Number>(code != 0);
    default:
      return static_cast<Number>(static_cast<int64_t>(code));
  }
}

// Casts: floats round to nearest even; integer types truncate toward zero and wrap.
template <typename Number>
KW_HOST_DEVICE uint64_t Encode(DataType type, Number value) {
  using enum DataType;
  using Real = std::conditional_t<std::is_same_v<Number, float>, float, double>;
  const auto real = static_cast<Real>(value);
  switch (type) {
    case kFloat32:
      return std::bit_cast<uint32_t>(static_cast<float>(value));
    case kFloat64:
      return std::bit_cast<uint64_t>(static_cast<double>(value));
    case kFloat16:
      return Float16Format::Encode(real);
    case kBFloat16:
      return BFloat16Format::Encode(real);
    case kFp8E4M3:
      return E4M3Format::Encode(real);
    case kFp8E5M2:
      return E5M2Format::Encode(real);
    case kFp8E8M0:
      return E8M0Format::Encode(real);
    case kFp6E2M3:
      return E2M3Format::Encode(real);
    case kFp6E3M2:
      return E3M2Format::Encode(real);
    case kFp4E2M1:
      return E2M1Format::Encode(real);
    case kBool:
      return value != 0;
    case kInt64:
      return static_cast<uint64_t>(ConvertNumber<int64_t>(value));
    default:
      if constexpr (std::is_floating_point_v<Number>) {
        if (value >= Number{0x1p63}) return 0;  // Its low bits are 0, unlike those it saturates to.
      }
      return static_cast<uint64_t>(ConvertNumber<int64_t>(value)) &
             ((uint64_t{1} << BitsOf(type)) - 1);
  }
}

// The finite numbers that a type holds, both ends included.
struct NumberRange {
  double lowest;
  double highest;
};

KW_HOST_DEVICE constexpr NumberRange RangeOf(DataType type) {
  using enum DataType;
  constexpr auto kUpTo = [](double highest) { return NumberRange{-highest, highest}; };
  switch (type) {
    case kFloat32:
      return kUpTo(std::numeric_limits<float>::max());
    case kFloat16:
      return kUpTo(65504);
    case kBFloat16:
      return kUpTo(0x1.FEp127);
    case kFp8E4M3:
      return kUpTo(448);
    case kFp8E5M2:
      return kUpTo(57344);
    case kFp8E8M0:
      return {0x1p-127, 0x1p127};
    case kFp6E2M3:
      return kUpTo(7.5);
    case kFp6E3M2:
      return kUpTo(28);
    case kFp4E2M1:
      return kUpTo(6);
    case kBool:
      return {0, 1};
    case kInt4:
      return {-8, 7};
    case kUint8:
      return {0, 255};
    case kInt8:
      return {-128, 127};
    case kInt32:
      return {-0x1p31, 0x1p31 - 1};
    case kInt64:
      return kUpTo(0x1p63);
    default:
      return kUpTo(std::numeric_limits<double>::max());
  }
}

// Quantizes: every type rounds to nearest even and saturates. NaN is encoded as a cast does.
template <typename Real>
KW_HOST_DEVICE uint64_t EncodeSaturated(DataType type, Real value) {
  const NumberRange range = RangeOf(type);
  if (type == DataType::kInt32 && value >= Real{0x1p31}) return 0x7FFFFFFF;  // No float holds it.
  if (value < static_cast<Real>(range.lowest)) value = static_cast<Real>(range.lowest);
  if (value > static_cast<Real>(range.highest)) value = static_cast<Real>(range.highest);
  return Encode(type, IsFloat(type) ? value : std::rint(value));
}

// `type` is int32 or int64.
KW_HOST_DEVICE int64_t LoadIndex(const void* data, DataType type, int64_t index) {
  return type == DataType::kInt64 ? static_cast<const int64_t*>(data)[index]
                                  : static_cast<const int32_t*>(data)[index];
}

template <typename Number>
KW_HOST_DEVICE Number LoadElement(const void* data, DataType type, int64_t index) {
  return Decode<Number>(type, LoadCode(data, type, index));
}

template <typename Number>
KW_HOST_DEVICE void StoreElement(void* data, DataType type, int64_t index, Number value) {
  StoreCode(data, type, index, Encode(type, value));
}

}  // namespace kernelwire
