#include "graph/ir/operands.h"

#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/descriptor.pb.h"
#include "google/protobuf/message.h"
#include "kernelwire/v1/operand.pb.h"

namespace kernelwire {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// Null if the node has no op.
const FieldDescriptor* OpField(const v1::Node& node) {
  return v1::Node::descriptor()->FindFieldByNumber(node.op_case());
}

// Visits each operand field of the node's op, with the number of tensors that it names.
void ForEachOperandField(
    const v1::Node& node,
    absl::FunctionRef<void(const Message& op, const FieldDescriptor*, v1::OperandRole, int count)>
        visit) {
  const FieldDescriptor* op_field = OpField(node);
  if (op_field == nullptr) return;
  const Message& op = v1::Node::GetReflection()->GetMessage(node, op_field);
  const google::protobuf::Reflection& reflection = *op.GetReflection();
  for (int i = 0; i < op_field->message_type()->field_count(); ++i) {
    const FieldDescriptor* field = op_field->message_type()->field(i);
    const v1::OperandRole role = field->options().GetExtension(v1::operand);
    if (role == v1::OPERAND_ROLE_UNSPECIFIED) continue;
    visit(op, field, role,
          field->is_repeated() ? reflection.FieldSize(op, field)
                               : int{reflection.HasField(op, field)});
  }
}

}  // namespace

std::string Operand::path() const {
  return index < 0 ? std::string(field) : absl::StrCat(field, "[", index, "]");
}

std::vector<Operand> OperandsOf(const v1::Node& node) {
  std::vector<Operand> operands;
  ForEachOperandField(
      node, [&](const Message& op, const FieldDescriptor* field, v1::OperandRole role, int count) {
        const google::protobuf::Reflection& reflection = *op.GetReflection();
        for (int i = 0; i < count; ++i) {
          operands.push_back(
              field->is_repeated()
                  ? Operand{field->name(), i, role, reflection.GetRepeatedInt64(op, field, i)}
                  : Operand{field->name(), -1, role, reflection.GetInt64(op, field)});
        }
      });
  return operands;
}

int64_t CountListedOperands(const v1::Node& node) {
  int64_t total = 0;
  ForEachOperandField(node, [&](const Message&, const FieldDescriptor* field, v1::OperandRole,
                                int count) { total += field->is_repeated() ? count : 0; });
  return total;
}

std::vector<std::string_view> MissingOperandsOf(const v1::Node& node) {
  std::vector<std::string_view> missing;
  ForEachOperandField(
      node, [&](const Message&, const FieldDescriptor* field, v1::OperandRole role, int count) {
        const bool is_optional =
            role == v1::OPERAND_ROLE_OPTIONAL_INPUT || role == v1::OPERAND_ROLE_OPTIONAL_OUTPUT;
        if (count == 0 && !is_optional) missing.push_back(field->name());
      });
  return missing;
}

void RenumberOperands(v1::Node& node, absl::FunctionRef<int64_t(int64_t)> renumber) {
  if (OpField(node) == nullptr) return;
  Message& op = *v1::Node::GetReflection()->MutableMessage(&node, OpField(node));
  const google::protobuf::Reflection& reflection = *op.GetReflection();
  ForEachOperandField(
      node, [&](const Message&, const FieldDescriptor* field, v1::OperandRole, int count) {
        for (int i = 0; i < count; ++i) {
          if (field->is_repeated()) {
            reflection.SetRepeatedInt64(&op, field, i,
                                        renumber(reflection.GetRepeatedInt64(op, field, i)));
          } else {
            reflection.SetInt64(&op, field, renumber(reflection.GetInt64(op, field)));
          }
        }
      });
}

std::string_view OpName(const v1::Node& node) {
  const FieldDescriptor* field = OpField(node);
  return field != nullptr ? field->name() : "";
}

}  // namespace kernelwire
