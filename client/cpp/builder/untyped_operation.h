#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "base/data_type.h"
#include "graph/ir/tensor_descriptor.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire::client::internal {

// What OperationBuilder and Operation hold. It works for any op through Protobuf's reflection, and
// relies on those two for the types of its values.
class UntypedOperation {
 public:
  // Integers of any width and enums are int64_t.
  using Element =
      std::variant<bool, int64_t, double, std::string, v1::Slice::Range, TensorDescriptor>;

  // `op` is one of the messages in v1::Node's oneof.
  explicit UntypedOperation(const google::protobuf::Descriptor& op);

  v1::Node::OpCase kind() const { return static_cast<v1::Node::OpCase>(op_field_->number()); }

  void Set(std::string_view attribute, std::vector<Element> elements);
  // Empty if it was not set.
  std::span<const Element> Get(std::string_view attribute) const;

  // In the order of the op's fields.
  std::vector<TensorDescriptor> Tensors() const;
  v1::Node ToNode() const;
  std::string ToString() const;
  absl::Status Validate() const;

  std::string name;
  DataType compute_data_type = DataType::kUnset;

 private:
  const google::protobuf::Descriptor& op() const { return *op_field_->message_type(); }
  bool DependsOnItsGraph() const;
  absl::Status ValidateAsGraph() const;

  const google::protobuf::FieldDescriptor* op_field_ = nullptr;  // Of v1::Node.
  std::map<int, std::vector<Element>> attributes_;               // By field index.
};

}  // namespace kernelwire::client::internal
