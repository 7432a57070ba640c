#include "server/plan/lowering/common/row_layout.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace kernelwire {
namespace {

// Two threads cannot write the same byte, so a sub-byte result goes to a wider temporary first.
DataType WritableType(DataType type) { return IsSubByte(type) ? DataType::kFloat64 : type; }

}  // namespace

RowLayout::RowLayout(ValueId x, Axes along, VariantBuilder& builder)
    : builder_(builder), dims_(builder.value(x).dims), along_(along) {
  for (size_t axis = 0; axis < dims_.size(); ++axis) {
    if (along_[axis]) {
      length_ = length_ * dims_[axis];
    } else {
      kept_dims_.push_back(dims_[axis]);
    }
  }
}

absl::StatusOr<std::optional<ValueId>> RowLayout::Input(std::optional<ValueId> id,
                                                        std::string_view name) {
  if (!id) return std::nullopt;
  if (const std::optional<ValueId> view = ViewAsRows(*id)) return view;

  // The copy is broadcast along the rows, but not across them.
  const Value& value = builder_.value(*id);
  Dims dims = dims_;
  const int missing = static_cast<int>(dims.size()) - value.rank();
  for (int axis = 0; axis < static_cast<int>(dims.size()); ++axis) {
    if (!along_[axis]) dims[axis] = axis < missing ? 1 : value.dim(axis - missing);
  }
  const ValueId copy = TemporaryInRowOrder(WritableType(value.type), dims);
  builder_.Note(absl::StrCat(name, " is copied: no one stride steps through its rows"));
  ABSL_RETURN_IF_ERROR(builder_.Copy(*id, copy));
  return ViewAsRows(copy);
}

absl::StatusOr<std::optional<ValueId>> RowLayout::RowInput(std::optional<ValueId> id,
                                                           std::string_view name) {
  if (!id) return std::nullopt;
  const Value& value = builder_.value(*id);
  const Dims dims = RowDims(1);
  if (Volume(value.dims) == 1) return builder_.View(*id, dims, Dims(dims.size(), 0));
  ABSL_ASSIGN_OR_RETURN(const ValueId contiguous, builder_.Contiguous(*id, value.type, name));
  return builder_.View(contiguous, dims, {});
}

ValueId RowLayout::Output(ValueId id, std::string_view name) {
  const DataType type = builder_.value(id).type;
  if (!IsSubByte(type)) {
    if (const std::optional<ValueId> view = ViewAsRows(id)) return *view;
  }
  const ValueId temporary = Redirect(id, TemporaryInRowOrder(WritableType(type), dims_), name);
  return builder_.View(temporary, RowDims(length_), {});
}

std::optional<ValueId> RowLayout::RowOutput(std::optional<ValueId> id, std::string_view name) {
  if (!id) return std::nullopt;
  if (const Value& output = builder_.value(*id); IsSubByte(output.type)) {
    id = Redirect(*id, builder_.Temporary(WritableType(output.type), output.dims), name);
  }
  const Value& value = builder_.value(*id);
  const bool has_all_axes = value.dims.size() == dims_.size();
  Dims strides;
  for (size_t axis = 0; axis < dims_.size(); ++axis) {
    if (!along_[axis]) strides.push_back(value.strides[has_all_axes ? axis : strides.size()]);
  }
  strides.emplace_back(1);
  return builder_.View(*id, RowDims(1), strides);
}

std::optional<ValueId> RowLayout::ContiguousOutput(std::optional<ValueId> id,
                                                   std::string_view name) {
  if (!id || builder_.value(*id).IsContiguous()) return id;
  const Value& output = builder_.value(*id);
  return Redirect(*id, builder_.Temporary(output.type, output.dims), name);
}

ValueId RowLayout::Temporary(DataType type, int64_t length) {
  return builder_.Temporary(type, RowDims(length));
}

// A task takes a part of one contiguous row, or of several strided ones that lie side by side.
std::optional<ValueId> RowLayout::PartResults(ValueId x, DataType type, int each) {
  constexpr int64_t kMinTaskElements = 8192;
  constexpr int64_t kEnoughTasks = 1024;
  constexpr int64_t kMaxRowsAcross = 64;
  const int64_t row_count = std::max<int64_t>(builder_.Largest(rows()), 1);
  const int64_t across =
      builder_.value(x).stride(-1) == 1 ? 1 : std::min(row_count, kMaxRowsAcross);
  const int64_t parts = std::min(builder_.Largest(length_) / (kMinTaskElements / across),
                                 kEnoughTasks / CeilDiv(row_count, across));
  if (parts < 4) return std::nullopt;
  builder_.Note(absl::StrCat("each row is split into ", parts, " parts"));
  return Temporary(type, parts * each);
}

absl::Status RowLayout::Finish() {
  for (const auto& [from, to] : deliveries_) ABSL_RETURN_IF_ERROR(builder_.Copy(from, to));
  return absl::OkStatus();
}

Dims RowLayout::RowDims(const Dim& length) const {
  Dims dims = kept_dims_;
  dims.push_back(length);
  return dims;
}

std::optional<ValueId> RowLayout::ViewAsRows(ValueId id) {
  const Value& value = builder_.value(id);
  const auto stride_of = [&](int axis) -> Dim {
    const int own = axis - static_cast<int>(dims_.size());
    return -own > value.rank() || value.dim(own) == 1 ? 0 : value.stride(own);
  };
  Dims strides;
  Dim step = 1;
  Dim covered = 1;
  for (int axis = static_cast<int>(dims_.size()) - 1; axis >= 0; --axis) {
    if (!along_[axis]) {
      strides.insert(strides.begin(), stride_of(axis));
    } else if (dims_[axis] != 1) {
      if (covered == 1) step = stride_of(axis);
      if (stride_of(axis) != covered * step) return std::nullopt;
      covered = covered * dims_[axis];
    }
  }
  strides.push_back(step);
  return builder_.View(id, RowDims(length_), strides);
}

ValueId RowLayout::TemporaryInRowOrder(DataType type, const Dims& dims) {
  Dims strides(dims.size());
  Dim stride = 1;
  for (const bool along : {true, false}) {
    for (int axis = static_cast<int>(dims.size()) - 1; axis >= 0; --axis) {
      if (along_[axis] != along) continue;
      strides[axis] = stride;
      stride = stride * dims[axis];
    }
  }
  return builder_.Temporary(type, dims, strides);
}

ValueId RowLayout::Redirect(ValueId output, ValueId temporary, std::string_view name) {
  builder_.Note(
      absl::StrCat(name, " is written through a copy: rows need whole bytes and one stride"));
  deliveries_.emplace_back(temporary, output);
  return temporary;
}

}  // namespace kernelwire
