#include <algorithm>
#include <cmath>
#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/sequences.h"

namespace kernelwire {
namespace {

// What both norms do. Returns the dims of the statistics.
template <typename Op>
std::optional<Dims> ResolveNorm(NodeContext& node, Op& op) {
  if (!op.has_epsilon()) op.set_epsilon(1e-5);
  if (op.epsilon() < 0 || !std::isfinite(op.epsilon())) {
    node.FailValue("epsilon", op.epsilon(), "a finite number, at least 0");
  }
  const Arg x = node.Input("x");
  node.ExpectFloat(x);
  for (const Arg& weight : {node.Input("scale"), node.Input("bias")}) {
    node.ExpectFloat(weight);
    node.ExpectBroadcastsTo(weight, x->dims);
  }
  node.ExpectFloat(node.Produce("y", x->dims));

  const std::optional<int> axis = node.Axis("axis", op.has_axis() ? op.axis() : -1, x);
  if (!axis) return std::nullopt;
  op.set_axis(*axis);
  if (*axis == 0) ExpectNotRagged(node, x);
  Dims dims = x->dims;
  std::fill(dims.begin() + *axis, dims.end(), 1);
  return dims;
}

}  // namespace

void ResolveLayerNorm(NodeContext& node) {
  const std::optional<Dims> dims = ResolveNorm(node, *node.proto().mutable_layer_norm());
  if (!dims) return;
  const DataType type =
      node.Input("x")->type == DataType::kFloat64 ? DataType::kFloat64 : DataType::kFloat32;
  node.ExpectFloat(node.Produce("mean", *dims, type));
  node.ExpectFloat(node.Produce("inv_std", *dims, type));
}

void ResolveRmsNorm(NodeContext& node) { ResolveNorm(node, *node.proto().mutable_rms_norm()); }

}  // namespace kernelwire
