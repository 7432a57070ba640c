#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/sequences.h"

namespace kernelwire {

void ResolveCumsum(NodeContext& node) {
  v1::Cumsum& op = *node.proto().mutable_cumsum();
  const Arg x = node.Input("x");
  if (const std::optional<int> axis = node.Axis("axis", op.has_axis() ? op.axis() : -1, x)) {
    op.set_axis(*axis);
    if (*axis == 0) ExpectNotRagged(node, x);
  }
  node.Produce("y", x->dims);
}

}  // namespace kernelwire
