#include "server/plan/lowering/common/grouped_operands.h"

#include <algorithm>
#include <array>

#include "graph/ir/data_type.h"

namespace kernelwire {

GroupedOperands::GroupedOperands(const Operation& operation, const VariantBuilder& builder) {
  const v1::GroupedMatmul& matmul = operation.node.grouped_matmul();
  a = static_cast<ValueId>(matmul.a());
  b = {.values = static_cast<ValueId>(matmul.b()),
       .zero_point = Optional(matmul.has_b_zero_point(), matmul.b_zero_point()),
       .scale = Optional(matmul.has_b_scale(), matmul.b_scale())};
  groups = static_cast<ValueId>(matmul.groups());
  bias = Optional(matmul.has_bias(), matmul.bias());
  c = static_cast<ValueId>(matmul.c());

  const std::array<std::optional<ValueId>, 5> terms = {a, b.values, b.zero_point, bias, c};
  const auto is_wide = [&](std::optional<ValueId> id) {
    return id && ExceedsFloat32(builder.value(*id).type);
  };
  if (ExceedsFloat32(FromProto(operation.node.compute_data_type())) ||
      std::ranges::any_of(terms, is_wide)) {
    accumulator_type = DataType::kFloat64;
  }
}

GroupedMatmulArgs GroupedOperands::Bind(const StepContext& context) const {
  return {.a = context[a],
          .b = b.Bind(context),
          .groups = context[groups],
          .bias = context[bias],
          .c = context[c],
          .accumulator_type = accumulator_type,
          .faults = context.faults()};
}

}  // namespace kernelwire
