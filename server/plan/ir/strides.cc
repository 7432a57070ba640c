#include "server/plan/ir/strides.h"

#include <cstdint>
#include <numeric>
#include <optional>
#include <span>

#include "absl/container/inlined_vector.h"

namespace kernelwire {
namespace {

// Adjacent dimensions that can be coalesced into one, with a single stride.
struct CoalescedDim {
  Dim length;
  Dim stride;
};

// Coalesces as far as possible. The result is innermost first, and never empty.
absl::InlinedVector<CoalescedDim, 4> Coalesce(const Value& value) {
  absl::InlinedVector<CoalescedDim, 4> coalesced;
  for (int axis = value.rank() - 1; axis >= 0; --axis) {
    if (value.dims[axis] == 1) continue;
    if (!coalesced.empty() &&
        value.strides[axis] == coalesced.back().length * coalesced.back().stride) {
      coalesced.back().length = coalesced.back().length * value.dims[axis];
    } else {
      coalesced.push_back({.length = value.dims[axis], .stride = value.strides[axis]});
    }
  }
  if (coalesced.empty()) coalesced.push_back({.length = 1, .stride = 1});
  return coalesced;
}

}  // namespace

bool FillsMultipleOf(int64_t bytes, DataType type, const Dim& count) {
  const int64_t bits = 8 * bytes;
  return count.IsMultipleOf(bits / std::gcd(bits, BitsOf(type)));
}

bool HasStrides(const Value& value, const Dims& strides) {
  for (int axis = 0; axis < value.rank(); ++axis) {
    if (value.dims[axis] != 1 && value.strides[axis] != strides[axis]) return false;
  }
  return true;
}

std::optional<Dims> ReshapedStrides(const Value& value, const Dims& dims) {
  // A new dimension can split a coalesced one, but cannot span two.
  const auto coalesced = Coalesce(value);
  const CoalescedDim* current = coalesced.data();
  Dim covered = 1;
  Dims strides(dims.size());
  for (size_t axis = dims.size(); axis-- > 0;) {
    if (current != &coalesced.back() && covered == current->length) {
      ++current;
      covered = 1;
    }
    strides[axis] = covered * current->stride;
    covered = covered * dims[axis];
  }
  if (current != &coalesced.back()) return std::nullopt;
  return strides;
}

Dims BroadcastStrides(const Value& value, const Dims& dims) {
  Dims strides(dims.size() - value.dims.size(), Dim(0));
  for (int axis = 0; axis < value.rank(); ++axis) {
    const bool repeats = value.dims[axis] == 1 && dims[strides.size()] != 1;
    strides.push_back(repeats ? Dim(0) : value.strides[axis]);
  }
  return strides;
}

Dim RowCount(const Value& value, int row_axes) {
  return Volume(std::span(value.dims).first(value.rank() - row_axes));
}

Dim RowLength(const Value& value, int row_axes) {
  return Volume(std::span(value.dims).last(row_axes));
}

std::optional<Dim> RowStride(const Value& value, int row_axes) {
  const Dims matrix = {RowCount(value, row_axes), RowLength(value, row_axes)};
  const std::optional<Dims> strides = ReshapedStrides(value, matrix);
  if (!strides || (matrix[1] != 1 && strides->back() != 1)) return std::nullopt;
  return matrix[0] == 1 ? Dim(0) : strides->front();
}

DataType ByteAddressable(DataType type) {
  if (!IsSubByte(type)) return type;
  return IsInteger(type) ? DataType::kInt8 : DataType::kFloat16;
}

}  // namespace kernelwire
