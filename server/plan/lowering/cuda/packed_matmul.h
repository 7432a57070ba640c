#pragma once

#include "absl/status/status.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

// Quantized weights that are read in place, where cuBLASLt would need them widened first.
absl::Status SupportsPackedMatmul(const Operation& operation, const VariantBuilder& builder);
// The same, if that is also faster.
absl::Status PackedMatmulPays(const Operation& operation, const VariantBuilder& builder);
// Any activation, and a residual.
bool PackedMatmulFuses(const Operation& operation, const VariantBuilder& builder);
absl::Status LowerPackedMatmul(const Operation& operation, VariantBuilder& builder);

}  // namespace kernelwire::cuda
