#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/sequences.h"

namespace kernelwire {

void ResolveArgmax(NodeContext& node) {
  v1::Argmax& op = *node.proto().mutable_argmax();
  const Arg x = node.Input("x");
  const std::optional<int> axis = node.Axis("axis", op.has_axis() ? op.axis() : -1, x);
  if (!axis) return;
  op.set_axis(*axis);
  if (*axis == 0) ExpectNotRagged(node, x);
  node.ExpectAtLeast("x", "axis size", x.dim(*axis), 1);

  Dims dims = x->dims;
  dims[*axis] = 1;
  if (!op.keep_dims() && dims.size() > 1) dims.erase(dims.begin() + *axis);
  const Arg indices = node.Produce("indices", dims, DataType::kInt64);
  node.ExpectIndexType(indices);
  if (indices && indices->type == DataType::kInt32) {
    node.ExpectAtMost("indices", "axis size, for int32 indices,", x.dim(*axis), INT32_MAX);
  }
}

}  // namespace kernelwire
