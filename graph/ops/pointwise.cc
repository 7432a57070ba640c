#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"

namespace kernelwire {
namespace {

// The enum lists the modes by their number of inputs.
size_t ArityOf(v1::PointwiseMode mode) {
  if (mode < v1::POINTWISE_MODE_ADD) return 1;
  return mode < v1::POINTWISE_MODE_SELECT ? 2 : 3;
}

bool GivesBool(v1::PointwiseMode mode) {
  return mode == v1::POINTWISE_MODE_NOT ||
         (mode >= v1::POINTWISE_MODE_EQ && mode <= v1::POINTWISE_MODE_XOR);
}

// Whether it maps integers to integers.
bool IsIntegral(const v1::Pointwise& op) {
  if (op.mode() == v1::POINTWISE_MODE_RELU) {
    const auto is_whole = [](double value) { return value == std::trunc(value); };
    return is_whole(op.relu_lower_clip()) && is_whole(op.relu_upper_clip()) &&
           is_whole(op.relu_slope());
  }
  return op.mode() != v1::POINTWISE_MODE_RECIPROCAL &&
         (op.mode() < v1::POINTWISE_MODE_EXP || op.mode() > v1::POINTWISE_MODE_SOFTPLUS);
}

void CheckRelu(const NodeContext& node, v1::Pointwise& op) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (!op.has_relu_lower_clip()) op.set_relu_lower_clip(0);
  if (!op.has_relu_slope()) op.set_relu_slope(0);
  node.ExpectFinite("relu_slope", op.relu_slope());
  const double lower = op.relu_lower_clip();
  if (std::isnan(lower) || lower == kInfinity) {
    node.FailValue("relu_lower_clip", lower, "a number below infinity");
  } else if (op.has_relu_upper_clip() && !(op.relu_upper_clip() >= lower)) {
    node.FailValue("relu_upper_clip", op.relu_upper_clip(),
                   absl::StrCat("at least the lower clip, ", lower));
  }
}

void CheckAttributes(const NodeContext& node, v1::Pointwise& op) {
  const auto only_for = [&](v1::PointwiseMode mode, std::string_view field, bool is_set) {
    if (!is_set || op.mode() == mode) return;
    node.Fail(Reason::kInvalidValue, field,
              absl::StrCat(field, " is set for ", v1::PointwiseMode_Name(op.mode()),
                           "; it applies only to ", v1::PointwiseMode_Name(mode)));
  };
  only_for(v1::POINTWISE_MODE_RELU, "relu_lower_clip", op.has_relu_lower_clip());
  only_for(v1::POINTWISE_MODE_RELU, "relu_upper_clip", op.has_relu_upper_clip());
  only_for(v1::POINTWISE_MODE_RELU, "relu_slope", op.has_relu_slope());
  only_for(v1::POINTWISE_MODE_SWISH, "swish_beta", op.has_swish_beta());
  only_for(v1::POINTWISE_MODE_ELU, "elu_alpha", op.has_elu_alpha());
  only_for(v1::POINTWISE_MODE_SOFTPLUS, "softplus_beta", op.has_softplus_beta());

  if (op.mode() == v1::POINTWISE_MODE_RELU) {
    CheckRelu(node, op);
  } else if (op.mode() == v1::POINTWISE_MODE_SWISH) {
    if (!op.has_swish_beta()) op.set_swish_beta(1);
    node.ExpectFinite("swish_beta", op.swish_beta());
  } else if (op.mode() == v1::POINTWISE_MODE_ELU) {
    if (!op.has_elu_alpha()) op.set_elu_alpha(1);
    node.ExpectFinite("elu_alpha", op.elu_alpha());
  } else if (op.mode() == v1::POINTWISE_MODE_SOFTPLUS) {
    if (!op.has_softplus_beta()) op.set_softplus_beta(1);
    if (op.softplus_beta() == 0 || !std::isfinite(op.softplus_beta())) {
      node.FailValue("softplus_beta", op.softplus_beta(), "a finite number other than 0");
    }
  }
}

std::optional<Dims> BroadcastDims(const NodeContext& node, const std::vector<Arg>& inputs) {
  Dims dims;
  for (int back = std::ranges::max(inputs, {}, &Arg::rank).rank(); back > 0; --back) {
    const Arg* sized = nullptr;
    for (const Arg& input : inputs) {
      if (input.rank() < back || input.dim(-back) == 1) continue;
      if (sized != nullptr && sized->dim(-back) != input.dim(-back)) {
        node.FailPair("inputs do not broadcast, as sizes other than 1", *sized, input);
        return std::nullopt;
      }
      sized = &input;
    }
    dims.push_back(sized != nullptr ? sized->dim(-back) : 1);
  }
  return dims;
}

}  // namespace

void ResolvePointwise(NodeContext& node) {
  v1::Pointwise& op = *node.proto().mutable_pointwise();
  if (op.mode() == v1::POINTWISE_MODE_UNSPECIFIED) {
    node.Fail(Reason::kAttributeNotSet, "mode", "mode is not set");
    return;
  }
  CheckAttributes(node, op);
  const bool only_converts =
      op.mode() == v1::POINTWISE_MODE_IDENTITY || op.mode() == v1::POINTWISE_MODE_CAST;
  if (!only_converts && (node.HasFloatInput() || !IsIntegral(op))) {
    node.UseComputeType(Computes::kInFloat);
  }

  const std::vector<Arg> inputs = node.Inputs("inputs");
  if (inputs.size() != ArityOf(op.mode())) {
    node.FailValue("inputs", absl::StrCat("a list of ", inputs.size()),
                   absl::StrCat(ArityOf(op.mode()), " for ", v1::PointwiseMode_Name(op.mode())));
  } else if (const std::optional<Dims> dims = BroadcastDims(node, inputs)) {
    node.Produce("output", *dims, GivesBool(op.mode()) ? DataType::kBool : DataType::kUnset);
  }
}

}  // namespace kernelwire
