#include <bitset>
#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/sequences.h"

namespace kernelwire {

void ResolveReduce(NodeContext& node) {
  v1::Reduce& op = *node.proto().mutable_reduce();
  if (op.mode() == v1::REDUCE_MODE_UNSPECIFIED) {
    node.Fail(Reason::kAttributeNotSet, "mode", "mode is not set");
  }
  const Arg x = node.Input("x");
  std::bitset<kMaxRank> is_reduced;
  for (int i = 0; i < op.axes_size(); ++i) {
    const std::string field = absl::StrCat("axes[", i, "]");
    const std::optional<int> axis = node.Axis(field, op.axes(i), x);
    if (!axis) return;
    if (is_reduced[*axis]) node.FailValue(field, op.axes(i), "each axis at most once");
    is_reduced.set(*axis);
  }
  if (is_reduced.none()) is_reduced.set();
  if (is_reduced[0]) ExpectNotRagged(node, x);

  op.clear_axes();
  Dims dims;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (is_reduced[axis]) op.add_axes(axis);
    if (!is_reduced[axis] || op.keep_dims()) dims.push_back(is_reduced[axis] ? 1 : x.dim(axis));
  }
  const Arg y = node.Produce("y", dims.empty() ? Dims{1} : dims);
  // A mean of integers keeps its fraction if its output can hold one.
  if (IsFloat(x->type) || (op.mode() == v1::REDUCE_MODE_MEAN && y && IsFloat(y->type))) {
    node.UseComputeType(Computes::kInFloat);
  }
}

}  // namespace kernelwire
