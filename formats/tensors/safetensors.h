#pragma once

// The .safetensors format.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "base/data_type.h"
#include "formats/tensors/extra_integers.h"
#include "formats/tensors/files.h"
#include "graph/ir/host_tensor.h"

namespace kernelwire {

// A tensor whose bytes are still in their file.
struct StoredTensor {
  absl::StatusOr<HostTensor> Read() const;

  DataType type;
  std::vector<int64_t> dims;
  FileRange bytes;
  const ExtraInteger* extra = nullptr;  // As in FileTensor.
};

enum class ExtraIntegers : uint8_t { kRefuse, kAccept };

// Reads only the header. The file is not trusted. A tensor that cannot be read, such as one of a
// type that we lack, holds its error and does not keep the others from use.
absl::StatusOr<std::map<std::string, absl::StatusOr<StoredTensor>>> ParseSafetensors(
    const FileRange& file, ExtraIntegers extras = ExtraIntegers::kRefuse);

// Whether the format has the type, and readers agree on its shape. SerializeSafetensors takes only
// those.
bool SafetensorsHas(DataType type);
absl::Cord SerializeSafetensors(const std::map<std::string, HostTensor>& tensors);

}  // namespace kernelwire
