#include "server/rpc/transport/parse_work.h"

#include "google/protobuf/io/coded_stream.h"
#include "grpcpp/support/proto_buffer_reader.h"

namespace kernelwire {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::io::CodedInputStream;

enum class WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

// A byte of packed integers can take eight in memory.
constexpr int kPackedBytesPerField = 16;

bool IsVarint(const FieldDescriptor& field) {
  return field.is_packable() && field.cpp_type() != FieldDescriptor::CPPTYPE_DOUBLE &&
         field.cpp_type() != FieldDescriptor::CPPTYPE_FLOAT;
}

bool IsCord(const FieldDescriptor& field) {
  return field.cpp_type() == FieldDescriptor::CPPTYPE_STRING &&
         field.cpp_string_type() == FieldDescriptor::CppStringType::kCord;
}

// Each method returns whether what it passed over was well-formed.
class Walker {
 public:
  Walker(CodedInputStream& input, int64_t max_fields) : input_(input), max_fields_(max_fields) {}

  const ParseWork& work() const { return work_; }

  bool PassMessage(const Descriptor& type) {
    while (work_.fields <= max_fields_) {
      const uint32_t tag = input_.ReadTag();
      if (tag == 0) return input_.ConsumedEntireMessage();
      ++work_.fields;
      if (!PassField(type, tag)) return false;
    }
    return true;
  }

 private:
  bool PassField(const Descriptor& type, uint32_t tag) {
    uint64_t ignored = 0;
    switch (static_cast<WireType>(tag & 7)) {
      case WireType::kVarint:
        return input_.ReadVarint64(&ignored);
      case WireType::kFixed64:
        return input_.Skip(sizeof(uint64_t));
      case WireType::kFixed32:
        return input_.Skip(sizeof(uint32_t));
      case WireType::kDelimited:
        return PassDelimited(type.FindFieldByNumber(static_cast<int>(tag >> 3)));
    }
    return false;  // Proto3 has no groups.
  }

  // `field` is null if it is unknown.
  bool PassDelimited(const FieldDescriptor* field) {
    int size = 0;
    if (!input_.ReadVarintSizeAsInt(&size)) return false;
    if (field != nullptr && field->message_type() != nullptr) {
      if (!input_.IncrementRecursionDepth()) return false;
      const CodedInputStream::Limit outer = input_.PushLimit(size);
      const bool passed = PassMessage(*field->message_type());
      input_.PopLimit(outer);
      input_.DecrementRecursionDepth();
      return passed;
    }
    if (field != nullptr && IsVarint(*field)) work_.fields += size / kPackedBytesPerField;
    if (field == nullptr || !IsCord(*field)) work_.copied_bytes += size;
    return input_.Skip(size);
  }

  CodedInputStream& input_;
  const int64_t max_fields_;
  ParseWork work_;
};

}  // namespace

ParseWork MeasureParseWork(grpc::ByteBuffer& bytes, const Descriptor& type, int64_t max_fields) {
  grpc::ProtoBufferReader reader(&bytes);
  CodedInputStream input(&reader);
  Walker walker(input, max_fields);
  const bool is_well_formed = walker.PassMessage(type);
  return {walker.work().fields, walker.work().copied_bytes, is_well_formed};
}

}  // namespace kernelwire
