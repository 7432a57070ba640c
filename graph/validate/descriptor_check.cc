#include "graph/validate/descriptor_check.h"

#include <bit>

#include "absl/strings/str_cat.h"
#include "graph/ir/data_type.h"
#include "graph/ir/scalar.h"
#include "graph/ir/shape.h"

namespace kernelwire {
namespace {

using enum Reason;

void CheckDims(const v1::Tensor& tensor, const FaultScope& faults) {
  const int rank = tensor.dims_size();
  if (rank > kMaxRank) {
    return faults.Add(kInvalidValue, "dims",
                      absl::StrCat("dims has ", rank, " entries; expected at most ", kMaxRank));
  }
  for (int axis = 0; axis < rank; ++axis) {
    if (tensor.dims(axis) > 0) continue;
    const std::string field = absl::StrCat("dims[", axis, "]");
    faults.Add(kInvalidValue, field,
               absl::StrCat(field, " is ", tensor.dims(axis), "; expected a positive size"));
  }
  const Shape shape(absl::MakeConstSpan(tensor.dims()));
  if (shape.Product().value_or(kMaxElements + 1) > kMaxElements) {
    faults.Add(kInvalidValue, "dims",
               absl::StrCat("dims [", shape, "] overflow; expected at most 2^56 elements"));
  }
  if (!tensor.dim_names().empty() && tensor.dim_names_size() != rank) {
    faults.Add(kInvalidValue, "dim_names",
               absl::StrCat("dim_names has ", tensor.dim_names_size(),
                            " entries; expected none, or one for each of the ", rank, " dims"));
  }
}

void CheckStrides(const v1::Tensor& tensor, const FaultScope& faults) {
  const int count = tensor.strides_size();
  if (count > kMaxRank || (count > 0 && !tensor.dims().empty() && count != tensor.dims_size())) {
    return faults.Add(kInvalidValue, "strides",
                      absl::StrCat("strides has ", count, " entries; expected none, or one for ",
                                   "each of the ", tensor.dims_size(), " dims"));
  }
  for (int axis = 0; axis < count; ++axis) {
    if (tensor.strides(axis) >= 0 && tensor.strides(axis) <= kMaxElements) continue;
    const std::string field = absl::StrCat("strides[", axis, "]");
    faults.Add(kInvalidValue, field,
               absl::StrCat(field, " is ", tensor.strides(axis), "; expected 0 to 2^56"));
  }
}

void CheckByValue(const v1::Tensor& tensor, const FaultScope& faults) {
  if (tensor.is_virtual()) {
    faults.Add(kInvalidValue, "is_virtual",
               absl::StrCat("a virtual tensor cannot be ",
                            tensor.is_runtime_value() ? "a run-time value" : "a by-value scalar"));
  }
  if (tensor.dims_size() > 1 || (tensor.dims_size() == 1 && tensor.dims(0) != 1) ||
      tensor.strides_size() > 1 || (!tensor.dim_names().empty() && !tensor.dim_names(0).empty())) {
    faults.Add(kInvalidValue, "dims", "a by-value scalar has dims and strides [1], with no name");
  }
  if (!tensor.has_value()) return;

  const v1::Scalar& value = tensor.value();
  const DataType declared = FromProto(tensor.data_type());
  if (TypeOf(value) == DataType::kUnset) {
    faults.Add(kAttributeNotSet, "value", "value holds no number");
  } else if (declared != DataType::kUnset && declared != TypeOf(value)) {
    faults.Add(kInvalidValue, "data_type",
               absl::StrCat("data_type is ", declared, "; expected its value's, ", TypeOf(value)));
  }
  if (value.uint8() > UINT8_MAX) {
    faults.Add(kInvalidValue, "value.uint8",
               absl::StrCat("value is ", value.uint8(), "; expected 0 to 255"));
  }
  if (value.int8() < INT8_MIN || value.int8() > INT8_MAX) {
    faults.Add(kInvalidValue, "value.int8",
               absl::StrCat("value is ", value.int8(), "; expected -128 to 127"));
  }
}

void CheckRagged(const v1::Tensor& tensor, const FaultScope& faults) {
  if (tensor.has_ragged_offset_multiplier() && !tensor.has_ragged_offset_uid()) {
    faults.Add(kAttributeNotSet, "ragged_offset_uid",
               "ragged_offset_multiplier is set, but ragged_offset_uid is not");
  }
  if (const int64_t multiplier = RaggedMultiplierOf(tensor);
      multiplier < 1 || multiplier > kMaxElements) {
    faults.Add(kInvalidValue, "ragged_offset_multiplier",
               absl::StrCat("ragged_offset_multiplier is ", multiplier, "; expected 1 to 2^56"));
  }
  if (tensor.has_ragged_offset_uid() && IsByValue(tensor)) {
    faults.Add(kInvalidValue, "ragged_offset_uid", "a by-value scalar cannot be ragged");
  }
}

}  // namespace

bool CheckDescriptor(const v1::Tensor& tensor, const FaultScope& faults) {
  const int64_t before = faults.count();
  CheckDims(tensor, faults);
  CheckStrides(tensor, faults);
  if (IsByValue(tensor)) CheckByValue(tensor, faults);
  CheckRagged(tensor, faults);
  const bool is_usable = faults.count() == before;

  if (const int64_t bytes = AlignmentOf(tensor);
      bytes <= 0 || !std::has_single_bit(static_cast<uint64_t>(bytes))) {
    faults.Add(kInvalidValue, "alignment",
               absl::StrCat("alignment is ", bytes, "; expected a positive power of two"));
  }
  return is_usable;
}

}  // namespace kernelwire
