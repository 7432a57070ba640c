#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "client/cpp/internal/connection.h"

namespace kernelwire::client {

// Overwrites a part of a tensor, over StripeCount connections. Later calls on the tensor cannot
// overtake it, even if it fails.
absl::Status WriteRegion(std::shared_ptr<Connection> connection, const std::string& tensor_id,
                         int64_t offset_bytes, const absl::Cord& bytes);

}  // namespace kernelwire::client
