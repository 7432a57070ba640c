#include "server/engine/execution/inline_tensor.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/element.h"
#include "graph/ir/data_type.h"
#include "graph/ir/scalar.h"

namespace kernelwire {
namespace {

// Floating-point types round. The others must hold the number exactly, or this returns false.
template <typename Number>
bool StoreNumber(std::byte* to, DataType type, int64_t index, Number number) {
  StoreElement(to, type, index, number);
  if (IsFloat(type)) return true;
  if constexpr (std::is_floating_point_v<Number>) {
    if (number >= 0x1p63) return false;  // The largest int64 would read back as this.
  }
  return LoadElement<Number>(to, type, index) == number;
}

absl::Status StoreScalar(const BindingSite& site, const v1::Scalar& scalar, DataType type,
                         std::byte* to) {
  const DataType given = TypeOf(scalar);
  if (given == DataType::kUnset) {
    return site.Refuse(Reason::kAttributeNotSet, "scalar", "the scalar has no value");
  }
  // The wire has wider fields for these two.
  if (!std::in_range<uint8_t>(scalar.uint8()) || !std::in_range<int8_t>(scalar.int8())) {
    return site.Refuse(Reason::kInvalidValue, "scalar",
                       absl::StrCat("the scalar is outside the range of ", given));
  }
  const auto store = [&](auto number) {
    if (StoreNumber(to, type, 0, number)) return absl::OkStatus();
    return site.Refuse(Reason::kInvalidValue, "scalar",
                       absl::StrCat("is ", type, ", which cannot hold ", number));
  };
  const uint64_t code = CodeOf(scalar, given);
  return IsFloat(given) ? store(Decode<double>(given, code)) : store(Decode<int64_t>(given, code));
}

}  // namespace

void CopyFromCord(const absl::Cord& from, std::byte* to) {
  for (const std::string_view chunk : from.Chunks()) {
    std::memcpy(to, chunk.data(), chunk.size());
    to += chunk.size();
  }
}

absl::Cord CopyToCord(const std::byte* from, int64_t bytes) {
  return absl::Cord(std::string(reinterpret_cast<const char*>(from), bytes));
}

InlineTensor::InlineTensor(const TensorInfo& info, Sizes sizes) : type_(info.type) {
  for (const Dim& dim : info.dims) dims_.push_back(dim.Evaluate(sizes));
  for (const Dim& stride : info.strides) strides_.push_back(stride.Evaluate(sizes));
  if (std::ranges::count(dims_, 0) > 0) {
    elements_ = reach_ = 0;
    return;
  }
  for (size_t axis = 0; axis < dims_.size(); ++axis) {
    elements_ *= dims_[axis];
    reach_ += (dims_[axis] - 1) * strides_[axis];
  }
}

template <typename Visit>
void InlineTensor::ForEachOffset(Visit visit) const {
  std::array<int64_t, kMaxRank> index{};
  int64_t offset = 0;
  for (int64_t i = 0; i < elements_ && visit(offset); ++i) {
    for (size_t axis = dims_.size(); axis-- > 0;) {
      if (++index[axis] < dims_[axis]) {
        offset += strides_[axis];
        break;
      }
      offset -= (dims_[axis] - 1) * strides_[axis];
      index[axis] = 0;
    }
  }
}

absl::Status InlineTensor::CheckCount(const BindingSite& site, const v1::TensorData& data) const {
  if (data.numbers().empty()) {
    if (std::cmp_equal(data.raw().size(), size_bytes())) return absl::OkStatus();
    return site.Refuse(Reason::kShapeMismatch, "data.raw",
                       absl::StrFormat("has %d bytes, but %v [%s] with strides [%s] takes %d",
                                       data.raw().size(), type_, absl::StrJoin(dims_, ", "),
                                       absl::StrJoin(strides_, ", "), size_bytes()));
  }
  if (!data.raw().empty()) {
    return site.Refuse(Reason::kInvalidValue, "data", "has both raw and numbers; send one");
  }
  if (data.numbers_size() == elements_) return absl::OkStatus();
  return site.Refuse(Reason::kShapeMismatch, "data.numbers",
                     absl::StrFormat("has %d numbers, but [%s] takes %d", data.numbers_size(),
                                     absl::StrJoin(dims_, ", "), elements_));
}

absl::Status InlineTensor::Store(const BindingSite& site, const v1::Binding& binding,
                                 std::byte* to) const {
  if (binding.has_scalar()) return StoreScalar(site, binding.scalar(), type_, to);
  const v1::TensorData& data = binding.data();
  if (data.numbers().empty()) {
    CopyFromCord(data.raw(), to);
    return absl::OkStatus();
  }

  std::memset(to, 0, size_bytes());
  int stored = 0;
  ForEachOffset([&](int64_t offset) {
    if (!StoreNumber(to, type_, offset, data.numbers(stored))) return false;
    ++stored;
    return true;
  });
  if (stored == elements_) return absl::OkStatus();
  return site.Refuse(Reason::kInvalidValue, absl::StrCat("data.numbers[", stored, "]"),
                     absl::StrFormat("is %v, which cannot hold numbers[%d] = %.17g", type_, stored,
                                     data.numbers(stored)));
}

std::optional<int64_t> InlineTensor::FindUnsafeInteger(const std::byte* from) const {
  constexpr int64_t kMaxSafe = int64_t{1} << 53;
  std::optional<int64_t> unsafe;
  if (type_ != DataType::kInt64) return unsafe;
  ForEachOffset([&](int64_t offset) {
    const auto value = LoadElement<int64_t>(from, type_, offset);
    if (value < -kMaxSafe || value > kMaxSafe) unsafe = value;
    return !unsafe;
  });
  return unsafe;
}

v1::TensorData InlineTensor::Load(const std::byte* from, bool as_numbers) const {
  v1::TensorData data;
  data.set_data_type(ToProto(type_));
  data.mutable_dims()->Assign(dims_.begin(), dims_.end());
  if (!as_numbers) {
    data.set_raw(CopyToCord(from, size_bytes()));
    return data;
  }
  data.mutable_numbers()->Reserve(static_cast<int>(elements_));
  ForEachOffset([&](int64_t offset) {
    data.add_numbers(LoadElement<double>(from, type_, offset));
    return true;
  });
  return data;
}

}  // namespace kernelwire
