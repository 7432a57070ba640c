#pragma once

#include <array>
#include <cstdint>

#include "base/data_type.h"

namespace kernelwire {

// Where a tensor's elements are during one call. It owns nothing. A default one stands for an
// absent optional operand.
struct TensorRef {
  void* data = nullptr;
  DataType type = DataType::kUnset;
  int rank = 0;
  std::array<int64_t, kMaxRank> dims = {};
  std::array<int64_t, kMaxRank> strides = {};  // In elements.

  KW_HOST_DEVICE bool present() const { return type != DataType::kUnset; }

  // Negative axes count from the end.
  KW_HOST_DEVICE int64_t dim(int axis) const { return dims[axis < 0 ? rank + axis : axis]; }
  KW_HOST_DEVICE int64_t stride(int axis) const { return strides[axis < 0 ? rank + axis : axis]; }

  KW_HOST_DEVICE int64_t volume() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= dims[axis];
    return product;
  }
};

}  // namespace kernelwire
