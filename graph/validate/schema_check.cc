#include "graph/validate/schema_check.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/unknown_field_set.h"

namespace kernelwire {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// A list on the stack, which is spelled out only for a fault.
struct Path {
  const Path* parent;
  const FieldDescriptor* field;
  int index;
};

std::string Spell(const Path* path) {
  if (path == nullptr) return "";
  std::string text =
      absl::StrCat(Spell(path->parent), path->parent != nullptr ? "." : "", path->field->name());
  if (path->field->is_repeated()) absl::StrAppend(&text, "[", path->index, "]");
  return text;
}

void Check(const Message& message, const Path* parent, FaultList& faults);

void CheckValue(const Message& message, const Path& path, FaultList& faults) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  const FieldDescriptor* field = path.field;
  if (field->message_type() != nullptr) {
    return Check(field->is_repeated() ? reflection.GetRepeatedMessage(message, field, path.index)
                                      : reflection.GetMessage(message, field),
                 &path, faults);
  }
  const int number = field->is_repeated()
                         ? reflection.GetRepeatedEnumValue(message, field, path.index)
                         : reflection.GetEnumValue(message, field);
  if (field->enum_type()->FindValueByNumber(number) == nullptr) {
    faults.Add(Reason::kInvalidValue, Spell(&path),
               absl::StrCat(Spell(&path), " is ", number, "; expected a value of ",
                            field->enum_type()->name()));
  }
}

void Check(const Message& message, const Path* parent, FaultList& faults) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    faults.Add(Reason::kInvalidValue, Spell(parent),
               absl::StrCat(parent != nullptr ? Spell(parent) : type.name(), " has field number ",
                            unknown.field(0).number(), ", which this version does not know"));
  }
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor* field = type.field(i);
    if (field->message_type() == nullptr && field->enum_type() == nullptr) continue;
    const int count = field->is_repeated() ? reflection.FieldSize(message, field)
                                           : int{reflection.HasField(message, field)};
    for (int index = 0; index < count; ++index) CheckValue(message, {parent, field, index}, faults);
  }
}

}  // namespace

void CheckSchema(const Message& message, FaultList& faults) { Check(message, nullptr, faults); }

}  // namespace kernelwire
