#include "server/plan/lowering/common/cumsum.h"

#include <array>
#include <optional>

#include "kernels/cuda/rowwise/scan.h"
#include "server/plan/lowering/cuda/item_runner.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

absl::Status Lower(const Operation& operation, VariantBuilder& builder) {
  const v1::Cumsum& cumsum = operation.node.cumsum();
  const Value& input = builder.value(cumsum.x());
  RowLayout rows(static_cast<ValueId>(cumsum.x()), RowLayout::Axes().set(cumsum.axis()), builder);
  if (!SuitsScan(input.type, builder.value(cumsum.y()).type, input.rank(),
                 builder.Largest(rows.rows()), builder.Largest(rows.length()))) {
    return LowerCumsum<ItemRunner>(operation, builder);
  }
  ABSL_ASSIGN_OR_RETURN(const std::optional<ValueId> x,
                        rows.Input(static_cast<ValueId>(cumsum.x()), "x"));
  const ValueId y = rows.Output(static_cast<ValueId>(cumsum.y()), "y");
  const std::optional<ValueId> scratch = rows.PartResults(*x, DataType::kInt64, kScanWordsPerPart);
  builder.Emit(
      [=, exclusive = cumsum.exclusive(), reverse = cumsum.reverse()](const StepContext& context) {
        return LaunchStatus(LaunchScan(
            {context[x], context[y], context[scratch], exclusive, reverse}, LaunchSiteIn(context)));
      });
  return rows.Finish();
}

constexpr std::array kLowerings = {Lowering{v1::Node::kCumsum, "cumsum", nullptr, Lower}};

}  // namespace

Lowerings CumsumLowerings() { return kLowerings; }

}  // namespace kernelwire::cuda
