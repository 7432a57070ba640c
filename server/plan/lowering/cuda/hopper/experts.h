#pragma once

#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

// A grouped matmul by itself.
absl::Status SupportsHopperGrouped(const Operation& operation, const VariantBuilder& builder);
absl::Status LowerHopperGrouped(const Operation& operation, VariantBuilder& builder);

// What FuseExperts makes of two, and of the nodes around them.
absl::Status SupportsExpertBlock(const Operation& operation, const VariantBuilder& builder);
absl::Status LowerExpertBlock(const Operation& operation, VariantBuilder& builder);

}  // namespace kernelwire::cuda
