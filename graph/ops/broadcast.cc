#include <algorithm>
#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/shape_attribute.h"

namespace kernelwire {

void ResolveBroadcast(NodeContext& node) {
  const Arg input = node.Input("input");
  const std::optional<Dims> dims = TakeShapeAttribute(node, *node.proto().mutable_broadcast());
  if (!dims) return;
  if (std::ranges::any_of(*dims, [](const Dim& dim) { return dim.constant().value_or(1) < 1; })) {
    node.FailValue("dims", node.Spell(*dims), "positive sizes");
    return;
  }
  node.ExpectBroadcastsTo(input, *dims);
  node.ProduceFrom(input, *dims);
}

}  // namespace kernelwire
