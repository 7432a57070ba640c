#include "server/plan/lowering/common/top_k.h"

#include <optional>

#include "absl/status/status_macros.h"
#include "server/plan/lowering/common/row_layout.h"

namespace kernelwire {

absl::Status LowerTopK(const Operation& operation, VariantBuilder& builder, TopKKernel kernel) {
  const v1::TopK& top_k = operation.node.top_k();
  const auto along = RowLayout::Axes().set(top_k.axis());
  RowLayout inputs(static_cast<ValueId>(top_k.x()), along, builder);
  RowLayout outputs(static_cast<ValueId>(top_k.values()), along, builder);
  ABSL_ASSIGN_OR_RETURN(const std::optional<ValueId> x,
                        inputs.Input(static_cast<ValueId>(top_k.x()), "x"));
  const ValueId values = outputs.Output(static_cast<ValueId>(top_k.values()), "values");
  const ValueId indices = outputs.Output(static_cast<ValueId>(top_k.indices()), "indices");

  constexpr int64_t kWords = sizeof(RankedElement) / sizeof(int64_t);
  const int64_t elements = kernel.scratch_per_row(builder.Largest(inputs.length()), top_k.k());
  std::optional<ValueId> scratch;
  if (elements > 0) scratch = inputs.Temporary(DataType::kInt64, kWords * elements);

  builder.Emit([=, smallest = top_k.smallest()](const StepContext& context) {
    return kernel.run({.x = context[x],
                       .values = context[values],
                       .indices = context[indices],
                       .smallest = smallest,
                       .scratch = static_cast<RankedElement*>(context[scratch].data)},
                      context.launch_context());
  });
  return outputs.Finish();
}

}  // namespace kernelwire
