#pragma once

#include <cstdint>

#include "google/protobuf/descriptor.h"
#include "grpcpp/support/byte_buffer.h"

namespace kernelwire {

// What parsing a message would take. Its size does not tell: a payload stays in gRPC's buffers and
// costs nothing, while two bytes can stand for an empty message that takes a hundred in memory.
struct ParseWork {
  int64_t fields = 0;  // At every depth. Packed integers count too, several to one field.
  int64_t copied_bytes = 0;
  bool is_well_formed = true;  // As far as it was looked at.
};

// Walks the message without allocating for its parts, and stops once it is past `max_fields`.
ParseWork MeasureParseWork(grpc::ByteBuffer& bytes, const google::protobuf::Descriptor& type,
                           int64_t max_fields);

}  // namespace kernelwire
