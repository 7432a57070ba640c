#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"

namespace kernelwire {
namespace {

// What quantize and dequantize both do. Returns y.
template <typename Op>
Arg ResolveScaling(NodeContext& node, Op& op) {
  const Arg x = node.Input("x");
  const Arg scale = node.Input("scale");
  node.ExpectFloat(scale);
  node.ExpectDims(node.Input("zero_point"), scale->dims);
  const Arg y = node.Produce("y", x->dims);

  const std::optional<int> axis = node.Axis("axis", op.has_axis() ? op.axis() : -1, x);
  if (!axis) return y;
  op.set_axis(*axis);
  if (op.block_size() < 0) {
    node.FailValue("block_size", op.block_size(), "at least 0");
  } else if (op.block_size() == 0) {
    node.ExpectOneOr(scale, {x.dim(*axis)});
  } else if (const std::optional<Dim> blocks = x.dim(*axis).CeilDividedBy(op.block_size())) {
    Dims dims = x->dims;
    dims[*axis] = *blocks;
    node.ExpectDims(scale, dims);
  } else {
    node.FailValue("block_size", op.block_size(),
                   absl::StrCat("one that divides the named part of ", node.Spell(x.dim(*axis))));
  }
  return y;
}

}  // namespace

void ResolveQuantize(NodeContext& node) {
  const Arg y = ResolveScaling(node, *node.proto().mutable_quantize());
  if (y && y->type == DataType::kBool) node.FailType(y, "a numeric type");
}

void ResolveDequantize(NodeContext& node) {
  node.ExpectFloat(ResolveScaling(node, *node.proto().mutable_dequantize()));
}

}  // namespace kernelwire
