#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/common/rowwise/top_k.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// How a device runs top-k.
struct TopKKernel {
  int64_t (*scratch_per_row)(int64_t length, int64_t k);
  absl::Status (*run)(const TopKArgs& args, const LaunchContext& launch_context);
};

absl::Status LowerTopK(const Operation& operation, VariantBuilder& builder, TopKKernel kernel);

}  // namespace kernelwire
