#include "server/plan/passes/rewrites/layout.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

namespace kernelwire::rewrites {
namespace {

using Axis = Layout::Axis;
using Extent = Layout::Extent;

Axis AxisOf(const Dim& size, const Dim& stride) {
  return size == 1 ? Axis() : Axis{Extent{size, stride}};
}

Dim SizeOf(const Axis& axis) {
  Dim size = 1;
  for (const Extent& extent : axis) size = size * extent.size;
  return size;
}

// Joins it to the last extent if it continues that.
void Append(const Extent& extent, Axis& axis) {
  if (!axis.empty() && axis.back().stride == extent.size * extent.stride) {
    axis.back() = {axis.back().size * extent.size, extent.stride};
  } else {
    axis.push_back(extent);
  }
}

std::optional<Dim> Quotient(const Dim& a, const Dim& b) {
  return a == b ? std::optional<Dim>(1) : a.DividedBy(b);
}

// Moves the innermost `size` elements of `rest` into an axis of their own.
std::optional<Axis> SplitOff(Dim size, Axis& rest) {
  Axis axis;
  while (size != 1) {
    if (rest.empty()) return std::nullopt;
    const Extent inner = rest.back();
    rest.pop_back();
    if (const std::optional<Dim> missing = Quotient(size, inner.size)) {
      axis.insert(axis.begin(), inner);
      size = *missing;
    } else if (const std::optional<Dim> spare = Quotient(inner.size, size)) {
      axis.insert(axis.begin(), Extent{size, inner.stride});
      rest.push_back({*spare, inner.stride * size});
      if (!rest.back().stride.valid()) return std::nullopt;
      size = 1;
    } else {
      return std::nullopt;
    }
  }
  return axis;
}

}  // namespace

Layout Layout::Of(ValueId id, const Value& value) {
  Layout layout = {.base = id};
  for (int axis = 0; axis < value.rank(); ++axis) {
    layout.axes.push_back(AxisOf(value.dim(axis), value.stride(axis)));
  }
  return layout;
}

Dims Layout::dims() const {
  Dims sizes;
  for (const Axis& axis : axes) sizes.push_back(SizeOf(axis));
  return sizes;
}

bool Layout::IsStrided() const {
  return std::ranges::all_of(axes, [](const Axis& axis) { return axis.size() <= 1; });
}

bool Layout::Repeats(int axis) const {
  return std::ranges::all_of(axes[axis], [](const Extent& extent) { return extent.stride == 0; });
}

Layout Layout::Transposed(absl::Span<const int> permutation) const {
  Layout result = {.base = base, .offset = offset};
  for (const int axis : permutation) result.axes.push_back(axes[axis]);
  return result;
}

Layout Layout::Swapped(int axis, int other) const {
  Layout result = *this;
  std::swap(result.axes[axis], result.axes[other]);
  return result;
}

Layout Layout::Stretched(const Dims& dims) const {
  Layout result = *this;
  result.axes.insert(result.axes.begin(), dims.size() - axes.size(), Axis());
  for (int axis = 0; axis < result.rank(); ++axis) {
    const Dim copies = Quotient(dims[axis], SizeOf(result.axes[axis])).value_or(1);
    if (copies != 1) Append({copies, 0}, result.axes[axis]);
  }
  return result;
}

Layout Layout::Compacted() const {
  Layout result = *this;
  for (int axis = 0; axis < rank(); ++axis) {
    if (Repeats(axis)) result.axes[axis].clear();
  }
  return result;
}

std::optional<Layout> Layout::Reshaped(const Dims& dims) const {
  Axis rest;
  for (const Axis& axis : axes) {
    for (const Extent& extent : axis) Append(extent, rest);
  }
  Layout result = {.base = base, .offset = offset, .axes = std::vector<Axis>(dims.size())};
  size_t extents = 0;
  for (size_t axis = dims.size(); axis-- > 0;) {
    std::optional<Axis> part = SplitOff(dims[axis], rest);
    if (!part) return std::nullopt;
    extents += part->size();
    result.axes[axis] = *std::move(part);
  }
  // A copy needs a dimension for each extent.
  if (!rest.empty() || extents > kMaxRank) return std::nullopt;
  return result;
}

std::optional<Layout> Layout::Sliced(int axis, const Dim& begin, const Dim& count,
                                     const Dim& step) const {
  if (axes[axis].size() > 1) return std::nullopt;
  const Dim stride = axes[axis].empty() ? 0 : axes[axis].front().stride;
  Layout result = *this;
  result.offset = offset + begin * stride;
  result.axes[axis] = AxisOf(count, stride * step);
  if (!result.offset.valid() || !(stride * step).valid()) return std::nullopt;
  return result;
}

}  // namespace kernelwire::rewrites
