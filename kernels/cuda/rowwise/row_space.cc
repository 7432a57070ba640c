#include "kernels/cuda/rowwise/row_space.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "kernels/common/fragment.h"

namespace kernelwire::cuda {
namespace {

constexpr int kWidestMoveBytes = 16;

// The address in elements.
uint64_t ElementAddress(const RowView& view) {
  return reinterpret_cast<uintptr_t>(view.data) / (BitsOf(view.type) / 8);
}

// `offsets` has the bits of all the strides that lead from one vector to another.
bool IsAligned(const RowView& view, uint64_t offsets, int width) {
  const int elements = std::min(width, kWidestMoveBytes * 8 / BitsOf(view.type));
  return (ElementAddress(view) | offsets) % elements == 0;
}

}  // namespace

bool RowView::HasVectors(int width) const {
  if (!present()) return true;
  return stride == 1 && IsAligned(*this, row_strides[0] | row_strides[1] | row_strides[2], width);
}

bool RowView::HasVectorsAcross(int width) const {
  return row_strides[0] == 1 && IsAligned(*this, stride | row_strides[1] | row_strides[2], width);
}

bool RowView::IsAlignedLike(const RowView& other, int width) const {
  uint64_t differences = ElementAddress(*this) ^ ElementAddress(other);
  for (int axis = 0; axis < kRank; ++axis)
    differences |= row_strides[axis] ^ other.row_strides[axis];
  return stride == 1 && other.stride == 1 && differences % width == 0;
}

std::optional<RowSpace> RowSpace::Of(std::initializer_list<const TensorRef*> operands) {
  const TensorRef& x = **operands.begin();
  RowSpace space;
  space.length_ = x.dim(-1);
  for (int axis = x.rank - 2; axis >= 0; --axis) {
    if (x.dims[axis] == 1) continue;
    const int last = space.rank_ - 1;
    const auto continues = [&](const TensorRef* operand) {
      return operand->strides[axis] == operand->strides[space.axes_[last]] * space.dims_[last];
    };
    if (last < 0 || !std::ranges::all_of(operands, continues)) {
      if (space.rank_ == RowView::kRank) return std::nullopt;
      space.axes_[space.rank_++] = axis;
    }
    space.dims_[space.rank_ - 1] *= x.dims[axis];
  }
  if (space.rows() >= Extent::kSmallIndices) return std::nullopt;
  return space;
}

RowView RowSpace::View(const TensorRef& operand) const {
  if (!operand.present()) return {};
  RowView view = {.data = operand.data, .type = operand.type, .stride = operand.stride(-1)};
  for (int axis = 0; axis < rank_; ++axis) view.row_strides[axis] = operand.strides[axes_[axis]];
  return view;
}

RowGrid::RowGrid(const RowSpace& space, int64_t parts)
    : inner_dims{Extent(space.dim(0)), Extent(space.dim(1))},
      rows(static_cast<uint32_t>(space.rows())),
      length(space.length()),
      part_length(RoundUp(CeilDiv(length, parts), kFragmentSize)) {}

bool LiesSideBySide(const RowSpace& space, const RowView& x) {
  return space.dim(0) > 1 && std::max<int64_t>(x.row_strides[0], 1) < x.stride;
}

unsigned PowerOfTwoFor(int64_t count, int64_t most) {
  return std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(count, 1, most)));
}

}  // namespace kernelwire::cuda
