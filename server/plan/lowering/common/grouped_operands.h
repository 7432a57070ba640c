#pragma once

#include <optional>

#include "kernels/common/grouped_matmul.h"
#include "server/plan/lowering/common/matmul_operands.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// The values of a grouped matmul, for the lowerings of every device.
struct GroupedOperands {
  GroupedOperands(const Operation& operation, const VariantBuilder& builder);

  GroupedMatmulArgs Bind(const StepContext& context) const;

  ValueId a;
  ScaledValue b;
  ValueId groups;
  std::optional<ValueId> bias;
  ValueId c;
  // Float64 if float32 would not honour the compute type or an operand.
  DataType accumulator_type = DataType::kFloat32;
};

}  // namespace kernelwire
