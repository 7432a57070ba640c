#include <array>
#include <cstdint>

#include "kernels/cpu/matmul/grouped.h"
#include "server/plan/lowering/common/grouped_operands.h"
#include "server/plan/lowering/common/item_lowering.h"
#include "server/plan/lowering/cpu/lowerings.h"

namespace kernelwire::cpu {
namespace {

absl::Status Lower(const Operation& operation, VariantBuilder& builder) {
  const GroupedOperands matmul(operation, builder);
  constexpr int64_t kWords = sizeof(GroupedPair) / sizeof(int64_t);
  const ValueId scratch =
      builder.Temporary(DataType::kInt64, {Volume(builder.value(matmul.groups).dims), kWords});
  builder.Emit([matmul, scratch](const StepContext& context) {
    GroupedMatmul(matmul.Bind(context), static_cast<GroupedPair*>(context[scratch].data),
                  *context.launch_context().workers);
    return absl::OkStatus();
  });
  return absl::OkStatus();
}

constexpr std::array<Lowering, 1> kLowerings = {
    {{v1::Node::kGroupedMatmul, "grouped_matmul", SupportsWholeBytes, Lower}}};

}  // namespace

Lowerings GroupedMatmulLowerings() { return kLowerings; }

}  // namespace kernelwire::cpu
