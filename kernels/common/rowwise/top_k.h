#pragma once

// The order in which top-k takes a row's elements, and how it writes them, on both devices.

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/common/rowwise/rows.h"

namespace kernelwire {

// An element of a row. The higher key comes first, and of equal ones the lower index.
struct RankedElement {
  KW_HOST_DEVICE bool operator<(const RankedElement& other) const {
    return key != other.key ? key > other.key : index < other.index;
  }

  uint64_t key;
  int64_t index;
};

// Rows run along the last dimension of each tensor. k is from 1 to their length.
struct TopKArgs {
  KW_HOST_DEVICE int64_t length() const { return x.dim(-1); }
  KW_HOST_DEVICE int64_t k() const { return indices.dim(-1); }

  // Number is int64_t for integers and bools, and otherwise a float that holds x exactly.
  template <typename Number>
  KW_HOST_DEVICE uint64_t KeyOf(Number value) const {
    constexpr uint64_t kSign = uint64_t{1} << 63;
    uint64_t key = UINT64_MAX;
    if constexpr (std::is_integral_v<Number>) {
      key = static_cast<uint64_t>(value) ^ kSign;
    } else if (!std::isnan(value)) {
      const auto bits = std::bit_cast<uint64_t>(value == 0 ? 0.0 : static_cast<double>(value));
      key = bits >= kSign ? ~bits : bits | kSign;
    }
    return smallest ? ~key : key;
  }

  // Makes element `index` of a row its result number `place`.
  template <typename Number>
  KW_HOST_DEVICE void Write(int64_t row, int64_t place, int64_t index) const {
    RowOf(values, row).Store(place, RowOf(x, row).Load<Number>(index));
    RowOf(indices, row).Store(place, index);
  }

  TensorRef x;
  TensorRef values;
  TensorRef indices;
  bool smallest = false;
  RankedElement* scratch = nullptr;  // Each kernel says how many it needs.
};

}  // namespace kernelwire
