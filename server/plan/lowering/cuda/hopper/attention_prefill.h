#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <optional>

#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/hopper/launch.h"
#include "server/plan/lowering/cuda/hopper/attention_problem.h"

namespace kernelwire::cuda {

// The launch of Hopper's prefill kernel, with the scratch of the launches around it.
class HopperPrefill {
 public:
  HopperPrefill(const HopperAttentionProblem& problem, bool multiplies_fp8,
                VariantBuilder& builder);

  // Whether the kernel can do without gathering the cache.
  static bool ReadsInPlace(const HopperAttentionProblem& problem);

  cudaError_t Launch(const AttentionParams& params, const SequenceCheck& check,
                     const StepContext& context, const hopper::Launch& launch) const;

 private:
  void ReserveForCache(const HopperAttentionProblem& problem, VariantBuilder& builder);
  void ReserveForMask(const HopperAttentionProblem& problem, VariantBuilder& builder);

  std::optional<ValueId> gathered_;
  std::optional<ValueId> gathered_sequences_;
  int32_t gathered_rows_ = 0;
  bool must_gather_ = false;
  std::optional<ValueId> mask_copy_;
  std::optional<ValueId> mask_ranges_;
  std::optional<ValueId> partials_;
  int64_t partial_rows_ = 0;
};

}  // namespace kernelwire::cuda
