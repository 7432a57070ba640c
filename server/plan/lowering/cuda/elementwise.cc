#include "server/plan/lowering/common/elementwise.h"

#include <array>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/elementwise/copy.h"
#include "kernels/cuda/elementwise/pointwise.h"
#include "kernels/cuda/elementwise/quantize.h"
#include "server/plan/lowering/common/copies.h"
#include "server/plan/lowering/common/item_lowering.h"
#include "server/plan/lowering/common/pointwise_chain.h"
#include "server/plan/lowering/cuda/item_runner.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

absl::Status LowerCopy(const Operation& operation, VariantBuilder& builder) {
  builder.Emit([chain = PointwiseChain(operation, builder)](const StepContext& context) {
    return LaunchStatus(LaunchCopy(chain.Resolve(context), LaunchSiteIn(context)));
  });
  return absl::OkStatus();
}

absl::Status SupportsConcatenate(const Operation& operation, const VariantBuilder& builder) {
  const bool has_bytes = !IsSubByte(builder.value(operation.node.concatenate().output()).type);
  return has_bytes ? absl::OkStatus() : Decline("");
}

// The parts that need no conversion share their launches.
absl::Status LowerConcatenate(const Operation& operation, VariantBuilder& builder) {
  const v1::Concatenate& concatenate = operation.node.concatenate();
  std::vector<PointwiseChain> parts;
  for (const Operation& copy :
       CopiesOfParts(concatenate, static_cast<ValueId>(concatenate.output()), builder)) {
    if (SupportsCopy(copy, builder).ok()) {
      parts.emplace_back(copy, builder);
    } else {
      ABSL_RETURN_IF_ERROR(builder.Lower(copy));
    }
  }
  if (parts.empty()) return absl::OkStatus();
  builder.Emit([parts = std::move(parts)](const StepContext& context) {
    std::vector<ElementSpace> spaces;
    spaces.reserve(parts.size());
    for (const PointwiseChain& part : parts) spaces.push_back(part.Resolve(context));
    return LaunchStatus(LaunchCopies(spaces, LaunchSiteIn(context)));
  });
  return absl::OkStatus();
}

absl::Status SupportsVectorPointwise(const Operation& operation, const VariantBuilder& builder) {
  const auto refuse = [](DataType type) {
    return Decline(absl::StrCat(
        "it computes in float32 on float32, float16, bfloat16, bool and FP8 inputs; this needs ",
        type));
  };
  const PointwiseChain chain(operation, builder);
  for (const auto& instruction :
       std::span(chain.program().instructions).first(chain.program().size)) {
    for (const auto& source : std::span(instruction.sources).first(instruction.source_count)) {
      if (!IsVectorInputType(source.type)) return refuse(source.type);
    }
    if (!IsVectorType(instruction.result)) return refuse(instruction.result);
    if (instruction.number != DataType::kFloat32) return refuse(instruction.number);
  }
  return absl::OkStatus();
}

template <auto kLaunch>
absl::Status LowerPointwise(const Operation& operation, VariantBuilder& builder) {
  builder.Emit([chain = PointwiseChain(operation, builder)](const StepContext& context) {
    return LaunchStatus(kLaunch(chain.program(), chain.Resolve(context), LaunchSiteIn(context)));
  });
  return absl::OkStatus();
}

struct QuantizationRunner {
  static absl::Status Run(const Quantization<double>& work, const StepContext& context) {
    return ItemRunner::Run(work, context);
  }
  static absl::Status Run(const Quantization<float>& work, const StepContext& context) {
    return LaunchStatus(LaunchQuantization(work, LaunchSiteIn(context)));
  }
};

constexpr std::array kLowerings = {
    Lowering{v1::Node::kPointwise, "copy", SupportsCopy, LowerCopy},
    Lowering{v1::Node::kPointwise, "vector_pointwise", SupportsVectorPointwise,
             LowerPointwise<LaunchVectorPointwise>},
    Lowering{v1::Node::kPointwise, "pointwise", SupportsOutputLayout,
             LowerPointwise<LaunchPointwise>},
    Lowering{v1::Node::kConcatenate, "concatenate", SupportsConcatenate, LowerConcatenate},
    Lowering{v1::Node::kQuantize, "quantize", nullptr, LowerQuantization<QuantizationRunner>},
    Lowering{v1::Node::kDequantize, "dequantize", nullptr, LowerQuantization<QuantizationRunner>},
    Lowering{v1::Node::kIota, "iota", SupportsOutputLayout, LowerIota<ItemRunner>},
};

}  // namespace

Lowerings ElementwiseLowerings() { return kLowerings; }

}  // namespace kernelwire::cuda
