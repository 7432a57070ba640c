#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"

namespace kernelwire {

void ResolveGather(NodeContext& node) {
  v1::Gather& op = *node.proto().mutable_gather();
  const Arg data = node.Input("data");
  const Arg indices = node.Input("indices");
  node.ExpectIndexType(indices);
  const std::optional<int> axis = node.Axis("axis", op.axis(), data);
  if (!axis) return;
  op.set_axis(*axis);

  Dims dims = data->dims;
  dims.insert(dims.erase(dims.begin() + *axis), indices->dims.begin(), indices->dims.end());
  node.ProduceFrom(data, dims);
}

}  // namespace kernelwire
