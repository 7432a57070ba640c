#pragma once

// Whether and how cuBLASLt can address strided tensors. It takes one batch stride per operand, and
// matrices that are contiguous one way.

#include <optional>

#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

struct MatrixLayout {
  bool column_major = false;
  Dim leading;
  Dim batch_stride;
};

// Of the last two dimensions. Row-major, where both ways would do.
std::optional<MatrixLayout> MatrixLayoutOf(const Value& value, const VariantBuilder& builder);

// A batched product as one call of cuBLASLt.
struct ProductLayout {
  Dim batch = 1;
  Dim rows;  // Of a and c, with the batch that shares one b folded in.
  MatrixLayout a;
  MatrixLayout b;
  MatrixLayout c;
};

// Nothing if a matrix has no layout, or the batch needs more than one stride.
std::optional<ProductLayout> ProductLayoutOf(const Value& a, const Value& b, const Value& c,
                                             const VariantBuilder& builder);

}  // namespace kernelwire::cuda
