#pragma once

#include <optional>

#include "absl/status/status.h"
#include "kernels/common/matmul.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// A ScaledTensor at planning time.
struct ScaledValue {
  ScaledTensor Bind(const StepContext& context) const {
    return {.values = context[values], .zero_point = context[zero_point], .scale = context[scale]};
  }

  ValueId values = 0;
  std::optional<ValueId> zero_point;
  std::optional<ValueId> scale;
};

// The values of a matmul operation, for the lowerings of every device.
struct MatmulOperands {
  MatmulOperands(const Operation& operation, const VariantBuilder& builder);

  MatmulArgs Bind(const StepContext& context) const;

  ScaledValue a;
  ScaledValue b;
  ValueId c;
  std::optional<ValueId> c_scale;
  std::optional<ValueId> bias;
  Epilogue epilogue;
  std::optional<ValueId> residual;
  // The narrowest of float32, float64 and int64 that honours the compute type and the operands.
  DataType accumulator_type;
};

// What every matmul kernel asks of an operation.
absl::Status SupportsMatmul(const Operation& operation, const VariantBuilder& builder);
// Whether what is fused is exact GELU, or a residual that MatmulOutput can hold, and c has a's type
// and rows.
bool FitsMatmulOutput(const Operation& operation, const VariantBuilder& builder);
// SupportsMatmul, and an accumulator type that BLAS has.
absl::Status SupportsBlas(const Operation& operation, const VariantBuilder& builder);

}  // namespace kernelwire
