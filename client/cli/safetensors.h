#pragma once

// The .safetensors format.

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "base/data_type.h"
#include "client/cpp/host_tensor.h"

namespace kernelwire::cli {

// The file is not trusted. A tensor that cannot be read, such as one of a type that we lack, holds
// its error and does not keep the others from use.
absl::StatusOr<std::map<std::string, absl::StatusOr<client::HostTensor>>> ParseSafetensors(
    absl::Cord file);

// Whether the format has the type, and readers agree on its shape. SerializeSafetensors takes only
// those.
bool SafetensorsHas(DataType type);
absl::Cord SerializeSafetensors(const std::map<std::string, client::HostTensor>& tensors);

}  // namespace kernelwire::cli
