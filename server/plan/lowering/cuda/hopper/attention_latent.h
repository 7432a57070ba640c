#pragma once

#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

// flash_attn on sm_90 for one wide KV head whose values are the first columns of its keys.
absl::Status HopperLatentSupports(const Operation& operation, const VariantBuilder& builder);
absl::Status LowerHopperLatent(const Operation& operation, VariantBuilder& builder);

}  // namespace kernelwire::cuda
