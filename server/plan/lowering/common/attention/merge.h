#pragma once

#include "absl/status/status.h"
#include "kernels/common/attention/merge.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

using MergeLauncher = absl::Status (*)(const MergeParams& params,
                                       const LaunchContext& launch_context);

// Lowers a merge of any number of partial results to calls of `launch`.
absl::Status LowerMergeAttention(const Operation& operation, VariantBuilder& builder,
                                 MergeLauncher launch);

}  // namespace kernelwire
