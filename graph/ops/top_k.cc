#include <cstdint>
#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/sequences.h"

namespace kernelwire {

void ResolveTopK(NodeContext& node) {
  v1::TopK& op = *node.proto().mutable_top_k();
  const Arg x = node.Input("x");
  const std::optional<int> axis = node.Axis("axis", op.has_axis() ? op.axis() : -1, x);
  if (!axis) return;
  op.set_axis(*axis);
  if (*axis == 0) ExpectNotRagged(node, x);
  if (op.k() < 1) {
    node.FailValue("k", op.k(), "at least 1");
    return;
  }
  if (!node.ExpectAtMost("k", "k", op.k(), x.dim(*axis))) return;

  Dims dims = x->dims;
  dims[*axis] = op.k();
  node.Produce("values", dims, IsFloat(x->type) ? DataType::kUnset : x->type);
  const Arg indices = node.Produce("indices", dims, DataType::kInt64);
  node.ExpectIndexType(indices);
  if (indices && indices->type == DataType::kInt32) {
    node.ExpectAtMost("indices", "axis size, for int32 indices,", x.dim(*axis), INT32_MAX);
  }
}

}  // namespace kernelwire
