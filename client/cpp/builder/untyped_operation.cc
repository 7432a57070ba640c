#include "client/cpp/builder/untyped_operation.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/functional/overload.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/descriptor.pb.h"
#include "google/protobuf/text_format.h"
#include "graph/ir/data_type.h"
#include "graph/ir/graph.h"
#include "graph/validate/fault.h"
#include "kernelwire/v1/operand.pb.h"

namespace kernelwire::client::internal {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;
using Element = UntypedOperation::Element;

// Sets a singular field, or adds to a repeated one.
void Write(Message& op, const FieldDescriptor* field, const Element& element) {
  const Reflection& reflection = *op.GetReflection();
  const auto write = [&](auto set, auto add, const auto& value) {
    field->is_repeated() ? (reflection.*add)(&op, field, value)
                         : (reflection.*set)(&op, field, value);
  };
  const auto write_integer = [&](int64_t value) {
    const auto narrow = static_cast<int32_t>(value);
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_ENUM:
        return write(&Reflection::SetEnumValue, &Reflection::AddEnumValue, narrow);
      case FieldDescriptor::CPPTYPE_INT32:
        return write(&Reflection::SetInt32, &Reflection::AddInt32, narrow);
      default:
        return write(&Reflection::SetInt64, &Reflection::AddInt64, value);
    }
  };
  std::visit(
      absl::Overload{
          write_integer,
          [&](const TensorDescriptor& tensor) { write_integer(tensor.uid()); },
          [&](bool value) { write(&Reflection::SetBool, &Reflection::AddBool, value); },
          [&](double value) { write(&Reflection::SetDouble, &Reflection::AddDouble, value); },
          [&](const std::string& text) {
            field->is_repeated() ? reflection.AddString(&op, field, text)
                                 : reflection.SetString(&op, field, text);
          },
          [&](const v1::Slice::Range& range) {
            reflection.AddMessage(&op, field)->CopyFrom(range);
          },
      },
      element);
}

std::string Print(const FieldDescriptor& field, const Element& element) {
  return std::visit(
      absl::Overload{
          [&](int64_t value) {
            const auto* type = field.enum_type();
            const auto* entry = type ? type->FindValueByNumber(static_cast<int>(value)) : nullptr;
            return entry ? std::string(entry->name()) : absl::StrCat(value);
          },
          [](const TensorDescriptor& tensor) { return tensor.ToString(); },
          [](bool value) { return std::string(value ? "true" : "false"); },
          [](double value) { return absl::StrCat(value); },
          [](const std::string& text) { return Quoted(text); },
          [](const v1::Slice::Range& range) {
            google::protobuf::TextFormat::Printer printer;
            printer.SetSingleLineMode(true);
            std::string text;
            return printer.PrintToString(range, &text) ? absl::StrCat("{ ", text, "}") : "";
          },
      },
      element);
}

bool IsRequiredOperand(const FieldDescriptor& field) {
  const v1::OperandRole role = field.options().GetExtension(v1::operand);
  return role == v1::OPERAND_ROLE_INPUT || role == v1::OPERAND_ROLE_OUTPUT ||
         role == v1::OPERAND_ROLE_UPDATED;
}

}  // namespace

UntypedOperation::UntypedOperation(const google::protobuf::Descriptor& op) {
  const google::protobuf::Descriptor& node = *v1::Node::descriptor();
  for (int i = 0; i < node.field_count(); ++i) {
    if (node.field(i)->message_type() == &op) op_field_ = node.field(i);
  }
}

void UntypedOperation::Set(std::string_view attribute, std::vector<Element> elements) {
  attributes_[op().FindFieldByName(attribute)->index()] = std::move(elements);
}

std::span<const Element> UntypedOperation::Get(std::string_view attribute) const {
  const auto found = attributes_.find(op().FindFieldByName(attribute)->index());
  return found == attributes_.end() ? std::span<const Element>() : found->second;
}

std::vector<TensorDescriptor> UntypedOperation::Tensors() const {
  std::vector<TensorDescriptor> tensors;
  for (const auto& [index, elements] : attributes_) {
    for (const Element& element : elements) {
      if (const auto* tensor = std::get_if<TensorDescriptor>(&element)) tensors.push_back(*tensor);
    }
  }
  return tensors;
}

v1::Node UntypedOperation::ToNode() const {
  v1::Node node;
  node.set_name(name);
  node.set_compute_data_type(ToProto(compute_data_type));
  Message& message = *v1::Node::GetReflection()->MutableMessage(&node, op_field_);
  for (const auto& [index, elements] : attributes_) {
    for (const Element& element : elements) Write(message, op().field(index), element);
  }
  return node;
}

std::string UntypedOperation::ToString() const {
  std::string text = absl::StrCat(op_field_->name(), " ", Quoted(name));
  for (int i = 0; i < op().field_count(); ++i) {
    const FieldDescriptor& field = *op().field(i);
    std::vector<std::string> values;
    for (const Element& element : Get(field.name())) values.push_back(Print(field, element));
    if (values.empty() && !IsRequiredOperand(field)) continue;
    absl::StrAppend(&text, "\n  ", field.name(), " = ",
                    values.empty() ? "unset" : absl::StrJoin(values, "; "));
  }
  absl::StrAppend(&text, "\n  compute_data_type = ", compute_data_type);
  return text;
}

absl::Status UntypedOperation::Validate() const {
  std::vector<Fault> faults;
  const auto add = [&](Reason reason, std::string_view field, std::string_view message) {
    faults.push_back({reason, std::string(field),
                      absl::StrCat(op_field_->name(), " ", Quoted(name), ": ", message)});
  };
  for (int i = 0; i < op().field_count(); ++i) {
    const std::string_view field = op().field(i)->name();
    const std::string path = absl::StrCat(op_field_->name(), ".", field);
    if (Get(field).empty() && IsRequiredOperand(*op().field(i))) {
      add(Reason::kAttributeNotSet, path, absl::StrCat(field, " is not set"));
    }
    for (const Element& element : Get(field)) {
      const auto* tensor = std::get_if<TensorDescriptor>(&element);
      if (tensor == nullptr) continue;
      if (!tensor->has_uid()) {
        add(Reason::kAttributeNotSet, path, absl::StrCat(field, " has no uid"));
      }
      for (const Fault& fault : FaultsOf(tensor->Validate())) {
        add(fault.reason, path, absl::StrCat(field, ": ", fault.message));
      }
    }
  }
  if (compute_data_type == DataType::kUnset) {
    add(Reason::kAttributeNotSet, "compute_data_type", "compute_data_type is not set");
  }
  if (!faults.empty()) return ToStatus(faults);
  return DependsOnItsGraph() ? absl::OkStatus() : ValidateAsGraph();
}

// Other tensors of the graph declare what named dimensions and ragged offsets refer to.
bool UntypedOperation::DependsOnItsGraph() const {
  const auto refers_outside = absl::Overload{
      [](const TensorDescriptor& tensor) {
        return !tensor.dim_names().empty() || tensor.ragged_offset_uid().has_value();
      },
      [](const std::string& dim_name) { return !dim_name.empty(); },
      [](const v1::Slice::Range& range) {
        return !range.begin_name().empty() || !range.end_name().empty();
      },
      [](const auto& /*number*/) { return false; },
  };
  for (const auto& [index, elements] : attributes_) {
    for (const Element& element : elements) {
      if (std::visit(refers_outside, element)) return true;
    }
  }
  return false;
}

absl::Status UntypedOperation::ValidateAsGraph() const {
  v1::Graph graph;
  *graph.add_nodes() = ToNode();
  const std::vector<TensorDescriptor> tensors = Tensors();
  for (auto tensor = tensors.begin(); tensor != tensors.end(); ++tensor) {
    if (std::find(tensors.begin(), tensor, *tensor) != tensor) continue;
    v1::Tensor& proto = *graph.add_tensors() = tensor->ToProto();
    proto.set_is_virtual(false);  // Its producer or reader is another node.
  }
  return Graph::Create(graph).status();
}

}  // namespace kernelwire::client::internal
