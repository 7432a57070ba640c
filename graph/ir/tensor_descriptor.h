#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "base/data_type.h"
#include "kernelwire/v1/tensor.pb.h"

namespace kernelwire {

// Describes one tensor of a graph; tensor.proto says what each field means. Setters take any value
// and chain, and Validate says what is wrong.
class TensorDescriptor {
 public:
  static TensorDescriptor FromProto(v1::Tensor proto);
  const v1::Tensor& ToProto() const { return proto_; }

  bool has_uid() const { return proto_.has_uid(); }
  int64_t uid() const { return proto_.uid(); }  // 0 if it has none.
  const std::string& name() const { return proto_.name(); }
  DataType data_type() const;
  absl::Span<const int64_t> dims() const { return proto_.dims(); }
  std::vector<std::string> dim_names() const;
  absl::Span<const int64_t> strides() const { return proto_.strides(); }
  bool is_virtual() const { return proto_.is_virtual(); }
  bool is_output() const { return !is_virtual(); }
  int64_t alignment() const;  // In bytes.
  bool is_by_value() const { return proto_.has_value() || is_runtime_value(); }
  bool is_runtime_value() const { return proto_.is_runtime_value(); }
  // The constant, or the default of a run-time value.
  std::optional<v1::Scalar> value() const;
  std::optional<int64_t> ragged_offset_uid() const;
  int64_t ragged_offset_multiplier() const;

  // The product of the dims. Fails if it overflows.
  absl::StatusOr<int64_t> Volume() const;

  TensorDescriptor& SetUid(int64_t uid);
  TensorDescriptor& ClearUid();
  TensorDescriptor& SetName(std::string_view name);
  TensorDescriptor& SetDataType(DataType type);
  TensorDescriptor& SetDims(absl::Span<const int64_t> dims);
  TensorDescriptor& SetDimNames(absl::Span<const std::string> names);
  TensorDescriptor& SetStrides(absl::Span<const int64_t> strides);
  TensorDescriptor& SetVirtual(bool is_virtual = true);
  TensorDescriptor& SetOutput(bool is_output = true) { return SetVirtual(!is_output); }
  TensorDescriptor& SetAlignment(int64_t bytes);
  TensorDescriptor& SetRaggedOffset(int64_t uid, int64_t multiplier = 1);
  TensorDescriptor& ClearRaggedOffset();

  // Each makes it a by-value scalar, with dims and strides [1] and the value's type.
  TensorDescriptor& SetValue(const v1::Scalar& value);
  TensorDescriptor& SetValue(float value);
  TensorDescriptor& SetValue(double value);
  TensorDescriptor& SetValue(uint8_t value);
  TensorDescriptor& SetValue(int8_t value);
  TensorDescriptor& SetValue(int32_t value);
  TensorDescriptor& SetValue(int64_t value);
  TensorDescriptor& SetValue(bool value);
  TensorDescriptor& ClearValue();
  // Makes it a by-value scalar that calls may set, and must set unless it has a value.
  TensorDescriptor& SetRuntimeValue(bool is_runtime_value = true);

  // Checks it alone, so no graph supplies its type or dims. The error carries every fault.
  absl::Status Validate() const;

  // Whether all but uid and name agree.
  bool LogicallyEquals(const TensorDescriptor& other) const;
  friend bool operator==(const TensorDescriptor& a, const TensorDescriptor& b);

  // `"x" (uid 1): float16 [4, 8], strides [1, 4]`.
  std::string ToString() const;
  template <typename Sink>
  friend void AbslStringify(Sink& sink, const TensorDescriptor& tensor) {
    sink.Append(tensor.ToString());
  }

 private:
  v1::Tensor proto_;
};

}  // namespace kernelwire
