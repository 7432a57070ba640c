#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "server/plan/lowering/common/matmul_operands.h"
#include "server/plan/lowering/cuda/cublaslt/layout.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

// How a matmul becomes one call of cuBLASLt, with at most one pass of ours before it for each input
// and one after it.
struct BlasRecipe {
  struct Input {
    ScaledValue source;  // Without a scale that is applied to the accumulators.
    std::optional<ValueId> late_scale;
    // What cuBLASLt reads instead of the source, if it cannot read that.
    std::optional<Value> staged;
  };

  Input a;
  Input b;
  // What cuBLASLt writes, unless it can apply the late scales and the epilogue and write c itself.
  std::optional<Value> accumulators;
  ProductLayout layout;
};

// Pure. For a matmul whose accumulator type is a float.
absl::StatusOr<BlasRecipe> ChooseBlasRecipe(const MatmulOperands& matmul,
                                            const VariantBuilder& builder);

}  // namespace kernelwire::cuda
