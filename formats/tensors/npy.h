#pragma once

// NumPy's .npy format.

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "base/data_type.h"
#include "formats/tensors/arrays.h"
#include "graph/ir/host_tensor.h"

namespace kernelwire {

bool IsNpy(const absl::Cord& file);

// Takes versions 1 to 3, in either byte order and either element order, and returns a row-major
// tensor. The file is not trusted.
absl::StatusOr<FileTensor> ParseNpy(absl::Cord file);

// Whether plain NumPy has the type. SerializeNpy takes only those.
bool NpyHas(DataType type);
absl::Cord SerializeNpy(const HostTensor& tensor);

}  // namespace kernelwire
