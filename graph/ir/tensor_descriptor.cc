#include "graph/ir/tensor_descriptor.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/element.h"
#include "graph/ir/canonical_bytes.h"
#include "graph/ir/data_type.h"
#include "graph/ir/scalar.h"
#include "graph/ir/shape.h"
#include "graph/validate/descriptor_check.h"
#include "graph/validate/fault_list.h"
#include "graph/validate/schema_check.h"

namespace kernelwire {
namespace {

std::string LogicalBytes(const TensorDescriptor& tensor) {
  v1::Tensor proto = tensor.ToProto();
  proto.clear_uid();
  proto.clear_name();
  proto.set_alignment(tensor.alignment());
  proto.set_ragged_offset_multiplier(tensor.ragged_offset_multiplier());
  return CanonicalBytes().Add(proto).bytes();
}

}  // namespace

TensorDescriptor TensorDescriptor::FromProto(v1::Tensor proto) {
  TensorDescriptor tensor;
  if (IsByValue(proto)) {
    if (proto.dims().empty()) proto.add_dims(1);
    if (proto.strides().empty()) proto.add_strides(1);
    if (proto.data_type() == v1::DATA_TYPE_UNSPECIFIED) {
      proto.set_data_type(kernelwire::ToProto(TypeOf(proto.value())));
    }
  }
  tensor.proto_ = std::move(proto);
  return tensor;
}

DataType TensorDescriptor::data_type() const { return kernelwire::FromProto(proto_.data_type()); }

std::vector<std::string> TensorDescriptor::dim_names() const {
  return {proto_.dim_names().begin(), proto_.dim_names().end()};
}

int64_t TensorDescriptor::alignment() const { return AlignmentOf(proto_); }

std::optional<v1::Scalar> TensorDescriptor::value() const {
  return proto_.has_value() ? std::optional(proto_.value()) : std::nullopt;
}

std::optional<int64_t> TensorDescriptor::ragged_offset_uid() const {
  return proto_.has_ragged_offset_uid() ? std::optional(proto_.ragged_offset_uid()) : std::nullopt;
}

int64_t TensorDescriptor::ragged_offset_multiplier() const { return RaggedMultiplierOf(proto_); }

absl::StatusOr<int64_t> TensorDescriptor::Volume() const {
  ABSL_ASSIGN_OR_RETURN(const Shape shape, Shape::Create(dims()));
  return shape.Product();
}

TensorDescriptor& TensorDescriptor::SetUid(int64_t uid) {
  proto_.set_uid(uid);
  return *this;
}

TensorDescriptor& TensorDescriptor::ClearUid() {
  proto_.clear_uid();
  return *this;
}

TensorDescriptor& TensorDescriptor::SetName(std::string_view name) {
  proto_.set_name(name);
  return *this;
}

TensorDescriptor& TensorDescriptor::SetDataType(DataType type) {
  proto_.set_data_type(kernelwire::ToProto(type));
  return *this;
}

TensorDescriptor& TensorDescriptor::SetDims(absl::Span<const int64_t> dims) {
  *proto_.mutable_dims() = {dims.begin(), dims.end()};
  return *this;
}

TensorDescriptor& TensorDescriptor::SetDimNames(absl::Span<const std::string> names) {
  *proto_.mutable_dim_names() = {names.begin(), names.end()};
  return *this;
}

TensorDescriptor& TensorDescriptor::SetStrides(absl::Span<const int64_t> strides) {
  *proto_.mutable_strides() = {strides.begin(), strides.end()};
  return *this;
}

TensorDescriptor& TensorDescriptor::SetVirtual(bool is_virtual) {
  proto_.set_is_virtual(is_virtual);
  return *this;
}

TensorDescriptor& TensorDescriptor::SetAlignment(int64_t bytes) {
  proto_.set_alignment(bytes);
  return *this;
}

TensorDescriptor& TensorDescriptor::SetRaggedOffset(int64_t uid, int64_t multiplier) {
  proto_.set_ragged_offset_uid(uid);
  proto_.set_ragged_offset_multiplier(multiplier);
  return *this;
}

TensorDescriptor& TensorDescriptor::ClearRaggedOffset() {
  proto_.clear_ragged_offset_uid();
  proto_.clear_ragged_offset_multiplier();
  return *this;
}

TensorDescriptor& TensorDescriptor::SetValue(const v1::Scalar& value) {
  *proto_.mutable_value() = value;
  return SetDims({1}).SetStrides({1}).SetDataType(TypeOf(value));
}

TensorDescriptor& TensorDescriptor::SetValue(float value) {
  proto_.mutable_value()->set_float32(value);
  return SetValue(proto_.value());
}

TensorDescriptor& TensorDescriptor::SetValue(double value) {
  proto_.mutable_value()->set_float64(value);
  return SetValue(proto_.value());
}

TensorDescriptor& TensorDescriptor::SetValue(uint8_t value) {
  proto_.mutable_value()->set_uint8(value);
  return SetValue(proto_.value());
}

TensorDescriptor& TensorDescriptor::SetValue(int8_t value) {
  proto_.mutable_value()->set_int8(value);
  return SetValue(proto_.value());
}

TensorDescriptor& TensorDescriptor::SetValue(int32_t value) {
  proto_.mutable_value()->set_int32(value);
  return SetValue(proto_.value());
}

TensorDescriptor& TensorDescriptor::SetValue(int64_t value) {
  proto_.mutable_value()->set_int64(value);
  return SetValue(proto_.value());
}

TensorDescriptor& TensorDescriptor::SetValue(bool value) {
  proto_.mutable_value()->set_boolean(value);
  return SetValue(proto_.value());
}

TensorDescriptor& TensorDescriptor::ClearValue() {
  proto_.clear_value();
  return *this;
}

TensorDescriptor& TensorDescriptor::SetRuntimeValue(bool is_runtime_value) {
  proto_.set_is_runtime_value(is_runtime_value);
  return is_runtime_value ? SetDims({1}).SetStrides({1}) : *this;
}

absl::Status TensorDescriptor::Validate() const {
  FaultList faults;
  CheckSchema(proto_, faults);
  const FaultScope scope(faults, "tensor", FaultScope::kNoIndex, name());
  if (proto_.data_type() == v1::DATA_TYPE_UNSPECIFIED) {
    scope.Add(Reason::kAttributeNotSet, "data_type", "data_type is not set");
  }
  if (dims().empty()) scope.Add(Reason::kAttributeNotSet, "dims", "dims is not set");
  CheckDescriptor(proto_, scope);
  return faults.ToStatus();
}

bool TensorDescriptor::LogicallyEquals(const TensorDescriptor& other) const {
  return LogicalBytes(*this) == LogicalBytes(other);
}

bool operator==(const TensorDescriptor& a, const TensorDescriptor& b) {
  return a.has_uid() == b.has_uid() && a.uid() == b.uid() && a.name() == b.name() &&
         a.LogicallyEquals(b);
}

std::string TensorDescriptor::ToString() const {
  std::string text = Quoted(name());
  if (has_uid()) absl::StrAppend(&text, " (uid ", uid(), ")");
  absl::StrAppend(&text, ": ", data_type(), " [", absl::StrJoin(dims(), ", "), "]");
  if (!proto_.dim_names().empty()) {
    absl::StrAppend(&text, ", names [", absl::StrJoin(proto_.dim_names(), ", "), "]");
  }
  if (!strides().empty())
    absl::StrAppend(&text, ", strides [", absl::StrJoin(strides(), ", "), "]");
  if (is_virtual()) absl::StrAppend(&text, ", virtual");
  if (proto_.has_alignment()) absl::StrAppend(&text, ", alignment ", alignment());
  if (is_runtime_value()) absl::StrAppend(&text, ", run-time value");
  if (proto_.has_value()) {
    const uint64_t code = CodeOf(proto_.value(), DataType::kFloat64);
    absl::StrAppend(&text, ", value ", Decode<double>(DataType::kFloat64, code));
  }
  if (proto_.has_ragged_offset_uid()) {
    absl::StrAppend(&text, ", ragged by uid ", proto_.ragged_offset_uid(), " times ",
                    ragged_offset_multiplier());
  }
  return text;
}

}  // namespace kernelwire
