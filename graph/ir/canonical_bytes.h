#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "google/protobuf/message.h"

namespace kernelwire {

// An encoding that is the same on every machine and with every Protobuf release, which Protobuf's
// own does not promise. Each value delimits itself, so different sequences never encode alike.
// Graph ids are hashes of it: it must never change.
class CanonicalBytes {
 public:
  // Eight bytes, little-endian.
  CanonicalBytes& Add(int64_t number);
  // The length, then the bytes.
  CanonicalBytes& Add(std::string_view text);
  // For each value that is set, by field number: that number, then the value. Then 0. Floats are
  // the bits of a double.
  CanonicalBytes& Add(const google::protobuf::Message& message);

  const std::string& bytes() const { return bytes_; }
  // In hex.
  std::string Sha256() const;

 private:
  void AddValue(const google::protobuf::Message& message,
                const google::protobuf::FieldDescriptor* field, int index);

  std::string bytes_;
};

}  // namespace kernelwire
