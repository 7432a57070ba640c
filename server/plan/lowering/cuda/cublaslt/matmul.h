#pragma once

#include "absl/status/status.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

absl::Status SupportsBlasLt(const Operation& operation, const VariantBuilder& builder);
absl::Status LowerToBlas(const Operation& operation, VariantBuilder& builder);

}  // namespace kernelwire::cuda
