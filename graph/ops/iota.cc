#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"

namespace kernelwire {

void ResolveIota(NodeContext& node) {
  v1::Iota& op = *node.proto().mutable_iota();
  if (op.size_name().empty() && op.size() < 1) {
    node.FailValue("size", op.size(), "a positive size, or a size_name");
    return;
  }
  const std::optional<Dim> size =
      op.size_name().empty() ? Dim(op.size()) : node.ParseDim("size_name", op.size_name());
  op.clear_size();
  op.clear_size_name();
  if (size) node.Produce("output", {*size});
}

}  // namespace kernelwire
