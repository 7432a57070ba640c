#pragma once

// The host's side of the fast row kernels: what they are told about their operands, and how the
// rows are spread over the grid.

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>

#include "kernels/common/indexing/extent.h"
#include "kernels/common/tensor_ref.h"

namespace kernelwire::cuda {

// An operand's rows, in the terms of a RowSpace. It is far smaller than a TensorRef, which a short
// kernel would wait to read.
struct RowView {
  static constexpr int kRank = 3;

  KW_HOST_DEVICE bool present() const { return type != DataType::kUnset; }

  // Whether `width` adjacent elements can move at once from the start of any row on.
  bool HasVectors(int width) const;
  // The same for an element of each of `width` neighbouring rows.
  bool HasVectorsAcross(int width) const;
  // Whether both have contiguous rows, with aligned vectors at the same indices.
  bool IsAlignedLike(const RowView& other, int width) const;

  void* data = nullptr;
  DataType type = DataType::kUnset;
  std::array<int64_t, kRank> row_strides = {};  // The innermost comes first.
  int64_t stride = 0;                           // Along a row.
};

// The rows that an op's operands have in common, in as few dimensions as their strides allow.
class RowSpace {
 public:
  // The first operand has whole rows. Nothing, if the rows have too many dimensions or are too
  // many.
  static std::optional<RowSpace> Of(std::initializer_list<const TensorRef*> operands);

  // Of one of the operands.
  RowView View(const TensorRef& operand) const;

  int64_t rows() const { return dims_[0] * dims_[1] * dims_[2]; }
  int64_t dim(int axis) const { return dims_[axis]; }
  int64_t length() const { return length_; }

 private:
  int rank_ = 0;
  std::array<int64_t, RowView::kRank> dims_ = {1, 1, 1};
  std::array<int, RowView::kRank> axes_ = {};  // Of each, the operands' innermost axis.
  int64_t length_ = 0;
};

// Which row, and which part of it, each group of threads takes.
struct RowGrid {
  static constexpr int64_t kMaxPartLength = 1 << 30;

  // Parts are whole fragments, so the last ones may be empty.
  RowGrid(const RowSpace& space, int64_t parts);

  std::array<Extent, RowView::kRank - 1> inner_dims;
  uint32_t rows;
  int64_t length;
  int64_t part_length;
};

// Whether neighbouring rows are closer in memory than a row's neighbouring elements.
bool LiesSideBySide(const RowSpace& space, const RowView& x);

// The least power of two that reaches `count`, or else `most`, which is one.
unsigned PowerOfTwoFor(int64_t count, int64_t most);

}  // namespace kernelwire::cuda
