#pragma once

#include <array>
#include <cstdint>

#include "base/element.h"
#include "kernels/common/fragment.h"
#include "kernels/common/tensor_ref.h"

namespace kernelwire {

// Returns index % size and leaves index / size: the next coordinate, from the innermost outwards.
KW_HOST_DEVICE int64_t TakeCoordinate(int64_t& index, int64_t size) {
  const int64_t coordinate = index % size;
  index /= size;
  return coordinate;
}

// A tensor seen with kRank dimensions, as NumPy broadcasts it: along one that it lacks, or that has
// size 1, every index names the same element.
template <int kRank>
struct BroadcastRef {
  using Coordinates = std::array<int64_t, kRank>;

  BroadcastRef() = default;
  explicit BroadcastRef(const TensorRef& tensor) : data(tensor.data), type(tensor.type) {
    for (int axis = -1; axis >= -kRank && axis >= -tensor.rank; --axis) {
      if (tensor.dim(axis) != 1) strides[kRank + axis] = tensor.stride(axis);
    }
  }

  KW_HOST_DEVICE bool present() const { return type != DataType::kUnset; }

  KW_HOST_DEVICE int64_t Offset(const Coordinates& at) const {
    int64_t offset = 0;
    for (int axis = 0; axis < kRank; ++axis) offset += at[axis] * strides[axis];
    return offset;
  }

  // Of an int32 or int64 tensor.
  KW_HOST_DEVICE int64_t Index(const Coordinates& at) const {
    return LoadIndex(data, type, Offset(at));
  }

  template <typename Real>
  KW_HOST_DEVICE Real Number(const Coordinates& at) const {
    return LoadAnyElement<Real>(data, type, Offset(at));
  }

  // The span along the last dimension that starts `at`, and stops before coordinate `end`.
  KW_HOST_DEVICE StridedSpan SpanAt(const Coordinates& at, int64_t end) const {
    return {.data = data,
            .type = type,
            .offset = Offset(at),
            .stride = strides[kRank - 1],
            .length = end - at[kRank - 1]};
  }

  void* data = nullptr;
  DataType type = DataType::kUnset;
  Coordinates strides = {};
};

}  // namespace kernelwire
