#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "kernels/common/attention/params.h"
#include "kernels/cuda/hopper/launch.h"
#include "server/plan/lowering/cuda/hopper/attention_problem.h"

namespace kernelwire::cuda {

// The launch of Hopper's prefill kernel, with the scratch that its mask needs.
class HopperPrefill {
 public:
  HopperPrefill(const HopperAttentionProblem& problem, VariantBuilder& builder);

  cudaError_t Launch(const AttentionParams& params, const StepContext& context,
                     const hopper::Launch& launch) const;

 private:
  std::optional<ValueId> mask_copy_;
  std::optional<ValueId> mask_ranges_;
};

}  // namespace kernelwire::cuda
