#include "formats/tensors/arrays.h"

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/element.h"
#include "formats/errors.h"
#include "graph/ir/shape.h"
#include "graph/validate/descriptor_check.h"

namespace kernelwire {
namespace {

// For dims that ContiguousBytes accepts.
int64_t CountOf(std::span<const int64_t> dims) { return *Shape(dims).Product(); }

// Visits each element's row-major index and its offset under `strides`.
void ForEachElement(std::span<const int64_t> dims, std::span<const int64_t> strides,
                    absl::FunctionRef<void(int64_t index, int64_t offset)> visit) {
  std::vector<int64_t> position(dims.size());
  for (int64_t index = 0, offset = 0, count = CountOf(dims); index < count; ++index) {
    visit(index, offset);
    for (size_t axis = dims.size(); axis-- > 0;) {
      offset += strides[axis];
      if (++position[axis] < dims[axis]) break;
      offset -= strides[axis] * std::exchange(position[axis], 0);
    }
  }
}

// Whether `code`, of `type`, stands for `value`, give or take a float's rounding.
bool Holds(DataType type, uint64_t code, double value) {
  const double held = Decode<double>(type, code);
  if (std::isnan(value)) return std::isnan(held);
  if (!IsFloat(type) && value >= 0x1p63) return false;  // The largest int64 reads back as 2^63.
  if (!IsFloat(type) || std::isinf(value)) return held == value;
  // Types without an infinity saturate instead of overflowing.
  const bool saturates = IsSubByte(type) && std::abs(value) > RangeOf(type).highest;
  return std::isfinite(held) && !saturates;
}

// An integer is compared as one, because a double would round it.
template <std::integral Integer>
bool Holds(DataType type, uint64_t code, Integer value) {
  if (IsFloat(type)) return Holds(type, code, static_cast<double>(value));
  return std::cmp_equal(Decode<int64_t>(type, code), value);
}

// `decode` makes a number of an element's bits.
template <typename Function>
absl::StatusOr<HostTensor> ConvertElements(const HostTensor& tensor, DataType type,
                                           Function decode) {
  const int64_t count = CountOf(tensor.dims);
  const std::string from(tensor.bytes);
  std::string to(BytesOf(type, count), '\0');
  for (int64_t i = 0; i < count; ++i) {
    const auto value = decode(LoadCode(from.data(), tensor.type, i));
    const uint64_t code = Encode(type, value);
    if (!Holds(type, code, value)) {
      const std::string text = std::floating_point<decltype(value)>
                                   ? absl::StrFormat("%.16g", static_cast<double>(value))
                                   : absl::StrCat(value);
      return Invalid("element ", i, " is ", text, ", which ", type, " cannot hold");
    }
    StoreCode(to.data(), type, i, code);
  }
  return HostTensor{type, tensor.dims, absl::Cord(std::move(to))};
}

}  // namespace

absl::StatusOr<int64_t> ContiguousBytes(DataType type, std::span<const int64_t> dims) {
  if (dims.size() > kMaxRank) {
    return Invalid("the shape has ", dims.size(), " dimensions; a tensor has at most ", kMaxRank);
  }
  // Zeros are left out, so that strides fit as well.
  double extent = 1;
  for (const int64_t dim : dims) extent *= static_cast<double>(std::max<int64_t>(dim, 1));
  if (extent > kMaxElements || std::ranges::any_of(dims, [](int64_t dim) { return dim < 0; })) {
    return Invalid("no tensor can have the shape [", absl::StrJoin(dims, ", "), "]");
  }
  return BytesOf(type, CountOf(dims));
}

int64_t SpanOf(std::span<const int64_t> dims, std::span<const int64_t> strides) {
  if (CountOf(dims) == 0) return 0;
  int64_t span = 1;
  for (size_t axis = 0; axis < dims.size(); ++axis) span += (dims[axis] - 1) * strides[axis];
  return span;
}

HostTensor ToContiguous(const HostTensor& strided, std::span<const int64_t> strides) {
  const DataType type = strided.type;
  const std::string from(strided.bytes);
  std::string to(BytesOf(type, CountOf(strided.dims)), '\0');
  ForEachElement(strided.dims, strides, [&](int64_t index, int64_t offset) {
    StoreCode(to.data(), type, index, LoadCode(from.data(), type, offset));
  });
  return {type, strided.dims, absl::Cord(std::move(to))};
}

absl::StatusOr<absl::Cord> ToStrided(const HostTensor& contiguous,
                                     std::span<const int64_t> strides) {
  const DataType type = contiguous.type;
  const int64_t span = SpanOf(contiguous.dims, strides);
  const std::string from(contiguous.bytes);
  std::string to(BytesOf(type, span), '\0');
  std::vector<bool> is_written(span);
  bool clashes = false;
  ForEachElement(contiguous.dims, strides, [&](int64_t index, int64_t offset) {
    const uint64_t code = LoadCode(from.data(), type, index);
    clashes |= is_written[offset] && LoadCode(to.data(), type, offset) != code;
    is_written[offset] = true;
    StoreCode(to.data(), type, offset, code);
  });
  if (clashes) {
    return Invalid("its strides [", absl::StrJoin(strides, ", "),
                   "] store several elements in one place, but the file's elements differ there");
  }
  return absl::Cord(std::move(to));
}

absl::StatusOr<HostTensor> Convert(const HostTensor& tensor, DataType type) {
  if (tensor.type == type) return tensor;
  if (IsFloat(tensor.type)) {
    return ConvertElements(tensor, type,
                           [&](uint64_t code) { return Decode<double>(tensor.type, code); });
  }
  return ConvertElements(tensor, type,
                         [&](uint64_t code) { return Decode<int64_t>(tensor.type, code); });
}

absl::StatusOr<HostTensor> Convert(const FileTensor& stored, DataType type) {
  const HostTensor& tensor = stored.tensor;
  if (stored.extra == nullptr) return Convert(tensor, type);
  if (!stored.extra->is_signed)
    return ConvertElements(tensor, type, [](uint64_t code) { return code; });
  const int unused_bits = 64 - BitsOf(tensor.type);
  return ConvertElements(tensor, type, [unused_bits](uint64_t code) {
    return static_cast<int64_t>(code << unused_bits) >> unused_bits;
  });
}

}  // namespace kernelwire
