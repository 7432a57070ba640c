#pragma once

#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

// flash_attn on sm_90, with TMA and wgmma: for few queries, for any number, and in FP8. Each
// expects an operation that flash_attn can take.
absl::Status HopperDecodeSupports(const Operation& operation, const VariantBuilder& builder);
absl::Status LowerHopperDecode(const Operation& operation, VariantBuilder& builder);

absl::Status HopperPrefillSupports(const Operation& operation, const VariantBuilder& builder);
absl::Status LowerHopperPrefill(const Operation& operation, VariantBuilder& builder);

absl::Status HopperFp8Supports(const Operation& operation, const VariantBuilder& builder);
absl::Status LowerHopperFp8(const Operation& operation, VariantBuilder& builder);

}  // namespace kernelwire::cuda
