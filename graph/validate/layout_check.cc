#include "graph/validate/layout_check.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "graph/validate/descriptor_check.h"

namespace kernelwire {
namespace {

// A stride and a size at their largest.
using Axes = absl::InlinedVector<std::pair<int64_t, int64_t>, kMaxRank>;

bool Overflows(const Axes& axes) {
  Dim count = 1;
  Dim extent = 1;
  for (const auto& [stride, size] : axes) {
    count = count * size;
    extent = extent + Dim(size - 1) * stride;
  }
  return std::max(count.UpperBound({}), extent.UpperBound({})) > kMaxElements;
}

// Each stride must step over all that the smaller ones span. The exact question is NP-hard, and
// only interleavings that nobody uses fail this test without overlapping.
bool MayOverlap(Axes axes) {
  std::ranges::sort(axes);
  int64_t extent = 1;
  for (const auto& [stride, size] : axes) {
    if (size > 1 && stride < extent) return true;
    extent += (size - 1) * stride;
  }
  return false;
}

bool HasContiguousStrides(const TensorInfo& tensor) {
  const Dims contiguous = ContiguousStrides(tensor.dims);
  for (size_t axis = 0; axis < contiguous.size(); ++axis) {
    if (tensor.dims[axis] != 1 && tensor.strides[axis] != contiguous[axis]) return false;
  }
  return true;
}

}  // namespace

bool CheckLayout(const TensorInfo& tensor, bool is_written, Sizes maxima,
                 std::span<const std::string> names, const FaultScope& faults) {
  const auto refuse = [&](std::string_view cause) {
    std::string layout = absl::StrCat("dims ", ToString(tensor.dims, names));
    if (tensor.has_declared_strides) {
      absl::StrAppend(&layout, " with strides ", ToString(tensor.strides, names));
    }
    faults.Add(Reason::kInvalidValue, tensor.has_declared_strides ? "strides" : "dims",
               absl::StrCat(layout, " ", cause));
    return false;
  };
  Axes axes;
  for (size_t axis = 0; axis < tensor.dims.size(); ++axis) {
    axes.emplace_back(tensor.strides[axis].UpperBound(maxima),
                      tensor.dims[axis].UpperBound(maxima));
  }
  if (Overflows(axes) || Volume(tensor.dims).UpperBound(maxima) > kMaxElements) {
    return refuse("overflow; expected at most 2^56 elements");
  }
  if (!is_written || !tensor.has_declared_strides) return true;
  if (MayOverlap(axes)) return refuse("overlap; a tensor that is written may not overlap itself");
  if (IsSubByte(tensor.type) && !HasContiguousStrides(tensor)) {
    return refuse(
        absl::StrCat("are not contiguous, as a written ", tensor.type, " tensor must be"));
  }
  return true;
}

}  // namespace kernelwire
