#pragma once

#include <cstdint>
#include <optional>

#include "base/data_type.h"
#include "graph/ir/dim.h"
#include "graph/ir/tensor_info.h"

namespace kernelwire {

// An index into a plan's values. The graph's tensors come first, so a TensorId is also a ValueId.
using ValueId = int32_t;

// A tensor as a plan lays it out.
struct Value {
  DataType type = DataType::kUnset;
  Dims dims;
  Dims strides;                 // In elements.
  int64_t alignment_bytes = 1;  // Of the first element in every call; at least the type's own.
  std::optional<Ragged> ragged;
  // A compile-time constant's bits. It can be read from memory like any other value, too.
  std::optional<uint64_t> constant_code;

  int rank() const { return static_cast<int>(dims.size()); }
  // Negative axes count from the end.
  const Dim& dim(int axis) const { return dims[axis < 0 ? rank() + axis : axis]; }
  const Dim& stride(int axis) const { return strides[axis < 0 ? rank() + axis : axis]; }

  // Row-major without gaps. Dimensions of size 1 do not count, here or below.
  bool IsContiguous() const;
  // The last dimension has stride 1, and every row starts on a multiple of `bytes`.
  bool HasAlignedRows(int64_t bytes) const;
};

}  // namespace kernelwire
