#include "server/plan/lowering/common/elementwise.h"

#include <array>

#include "kernels/cpu/elementwise/pointwise.h"
#include "server/plan/lowering/common/item_lowering.h"
#include "server/plan/lowering/common/pointwise_chain.h"
#include "server/plan/lowering/cpu/item_runner.h"
#include "server/plan/lowering/cpu/lowerings.h"

namespace kernelwire::cpu {
namespace {

absl::Status LowerCopy(const Operation& operation, VariantBuilder& builder) {
  builder.Emit([chain = PointwiseChain(operation, builder)](const StepContext& context) {
    Copy(chain.Resolve(context), *context.launch_context().workers);
    return absl::OkStatus();
  });
  return absl::OkStatus();
}

absl::Status LowerPointwise(const Operation& operation, VariantBuilder& builder) {
  builder.Emit([chain = PointwiseChain(operation, builder)](const StepContext& context) {
    Pointwise(chain.program(), chain.Resolve(context), *context.launch_context().workers);
    return absl::OkStatus();
  });
  return absl::OkStatus();
}

constexpr std::array kLowerings = {
    Lowering{v1::Node::kPointwise, "copy", SupportsCopy, LowerCopy},
    Lowering{v1::Node::kPointwise, "pointwise", SupportsOutputLayout, LowerPointwise},
    Lowering{v1::Node::kQuantize, "quantize", nullptr, LowerQuantization<ItemRunner>},
    Lowering{v1::Node::kDequantize, "dequantize", nullptr, LowerQuantization<ItemRunner>},
    Lowering{v1::Node::kIota, "iota", SupportsOutputLayout, LowerIota<ItemRunner>},
};

}  // namespace

Lowerings ElementwiseLowerings() { return kLowerings; }

}  // namespace kernelwire::cpu
