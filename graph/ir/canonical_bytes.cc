#include "graph/ir/canonical_bytes.h"

#include <array>
#include <bit>
#include <vector>

#include "absl/strings/escaping.h"
#include "google/protobuf/descriptor.h"
#include "openssl/sha.h"

namespace kernelwire {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

CanonicalBytes& CanonicalBytes::Add(int64_t number) {
  static_assert(std::endian::native == std::endian::little);
  bytes_.append(reinterpret_cast<const char*>(&number), sizeof(number));
  return *this;
}

CanonicalBytes& CanonicalBytes::Add(std::string_view text) {
  Add(std::ssize(text));
  bytes_.append(text);
  return *this;
}

CanonicalBytes& CanonicalBytes::Add(const Message& message) {
  std::vector<const FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const int count = field->is_repeated() ? message.GetReflection()->FieldSize(message, field) : 1;
    for (int index = 0; index < count; ++index)
      Add(field->number()).AddValue(message, field, index);
  }
  return Add(int64_t{0});
}

void CanonicalBytes::AddValue(const Message& message, const FieldDescriptor* field, int index) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  const auto read = [&](auto singular, auto repeated) -> decltype(auto) {
    return field->is_repeated() ? (reflection.*repeated)(message, field, index)
                                : (reflection.*singular)(message, field);
  };
  using R = google::protobuf::Reflection;
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      Add(read(&R::GetInt32, &R::GetRepeatedInt32));
      break;
    case FieldDescriptor::CPPTYPE_INT64:
      Add(read(&R::GetInt64, &R::GetRepeatedInt64));
      break;
    case FieldDescriptor::CPPTYPE_UINT32:
      Add(read(&R::GetUInt32, &R::GetRepeatedUInt32));
      break;
    case FieldDescriptor::CPPTYPE_UINT64:
      Add(static_cast<int64_t>(read(&R::GetUInt64, &R::GetRepeatedUInt64)));
      break;
    case FieldDescriptor::CPPTYPE_BOOL:
      Add(int64_t{read(&R::GetBool, &R::GetRepeatedBool)});
      break;
    case FieldDescriptor::CPPTYPE_ENUM:
      Add(read(&R::GetEnumValue, &R::GetRepeatedEnumValue));
      break;
    case FieldDescriptor::CPPTYPE_FLOAT:
      Add(std::bit_cast<int64_t>(double{read(&R::GetFloat, &R::GetRepeatedFloat)}));
      break;
    case FieldDescriptor::CPPTYPE_DOUBLE:
      Add(std::bit_cast<int64_t>(read(&R::GetDouble, &R::GetRepeatedDouble)));
      break;
    case FieldDescriptor::CPPTYPE_STRING:
      Add(read(&R::GetString, &R::GetRepeatedString));
      break;
    case FieldDescriptor::CPPTYPE_MESSAGE:
      Add(field->is_repeated() ? reflection.GetRepeatedMessage(message, field, index)
                               : reflection.GetMessage(message, field));
      break;
  }
}

std::string CanonicalBytes::Sha256() const {
  std::array<char, SHA256_DIGEST_LENGTH> digest = {};
  SHA256(reinterpret_cast<const uint8_t*>(bytes_.data()), bytes_.size(),
         reinterpret_cast<uint8_t*>(digest.data()));
  return absl::BytesToHexString({digest.data(), digest.size()});
}

}  // namespace kernelwire
