#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace kernelwire {

enum class UnknownFields : uint8_t { kRefuse, kIgnore };

// Reads Protobuf JSON by the standard, as the Python client does: a key that stands twice is an
// error, and does not replace the first. An error gives the line, the column and the cause.
absl::Status ParseJsonMessage(std::string_view text, google::protobuf::Message& message,
                              UnknownFields unknown_fields = UnknownFields::kRefuse);

}  // namespace kernelwire
