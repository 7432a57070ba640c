#pragma once

// FP8 times FP8 on sm_90, where cuBLASLt applies scales for each row and column, or for each block.

#include "absl/status/status.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

absl::Status SupportsScaledFp8(const Operation& operation, const VariantBuilder& builder);
absl::Status LowerScaledFp8(const Operation& operation, VariantBuilder& builder);

}  // namespace kernelwire::cuda
