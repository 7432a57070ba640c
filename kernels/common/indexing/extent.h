#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/common/broadcast_ref.h"

namespace kernelwire {

// The size of a dimension, prepared so that dividing an index below 2^31 by it takes one
// multiplication (Granlund and Montgomery, 1994). A GPU has no instruction that divides.
class Extent {
 public:
  Extent() = default;
  explicit Extent(int64_t size) : size_(size) {
    const auto divisor = static_cast<uint64_t>(std::clamp<int64_t>(size, 1, kSmallIndices));
    shift_ = std::bit_width(divisor - 1);
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1);
  }

  KW_HOST_DEVICE int64_t size() const { return size_; }

  // As TakeCoordinate.
  KW_HOST_DEVICE int64_t Take(int64_t& index) const {
    if (index >= kSmallIndices) return TakeCoordinate(index, size_);
    auto small = static_cast<uint32_t>(index);
    const uint32_t coordinate = Take(small);
    index = small;
    return coordinate;
  }

  KW_HOST_DEVICE uint32_t Take(uint32_t& index) const {
    const uint32_t whole = index;
    index = (static_cast<uint32_t>(uint64_t{whole} * multiplier_ >> 32) + whole) >> shift_;
    return whole - index * static_cast<uint32_t>(size_);
  }

  static constexpr int64_t kSmallIndices = int64_t{1} << 31;

 private:
  int64_t size_ = 1;
  uint32_t multiplier_ = 1;
  int shift_ = 0;
};

}  // namespace kernelwire
