#pragma once

#include "absl/status/status.h"
#include "server/plan/lowering.h"

namespace kernelwire::cuda {

// Lowers a matmul that SupportsBlas accepts to cuBLASLt.
absl::Status LowerToBlas(const Operation& operation, VariantBuilder& builder);

}  // namespace kernelwire::cuda
