#include "server/plan/ir/operation.h"

#include <optional>
#include <string_view>

namespace kernelwire {

WeightValues WeightsOf(const Operation& operation) {
  const v1::Matmul& matmul = operation.node.matmul();
  return {.b = static_cast<ValueId>(matmul.b()),
          .scale = Optional(matmul.has_b_scale(), matmul.b_scale()),
          .zero_point = Optional(matmul.has_b_zero_point(), matmul.b_zero_point()),
          .bias = operation.bias};
}

std::optional<MatmulFusion::Norm> AsRowNorm(const v1::Node& node, const Value& x) {
  const auto along_rows = [&](const auto& norm) -> std::optional<MatmulFusion::Norm> {
    if (norm.axis() != x.rank() - 1) return std::nullopt;
    return MatmulFusion::Norm{.epsilon = norm.epsilon(),
                              .scale = Optional(norm.has_scale(), norm.scale())};
  };
  if (node.has_rms_norm()) return along_rows(node.rms_norm());

  const v1::LayerNorm& layer_norm = node.layer_norm();
  std::optional<MatmulFusion::Norm> norm = along_rows(layer_norm);
  if (!norm || layer_norm.has_mean() || layer_norm.has_inv_std()) return std::nullopt;
  norm->centered = true;
  norm->bias = Optional(layer_norm.has_bias(), layer_norm.bias());
  return norm;
}

std::string_view NameOf(Activation activation) {
  switch (activation) {
    case Activation::kRelu:
      return "ReLU";
    case Activation::kClamp:
      return "clamp";
    case Activation::kGelu:
      return "exact GELU";
    case Activation::kGeluTanh:
      return "GELU";
    case Activation::kSwish:
      return "Swish";
    case Activation::kNone:
      break;
  }
  return "";
}

}  // namespace kernelwire
