#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/shape_attribute.h"

namespace kernelwire {

void ResolveReshape(NodeContext& node) {
  const Arg input = node.Input("input");
  const std::optional<Dims> target = TakeShapeAttribute(node, *node.proto().mutable_reshape());
  if (!target) return;

  Dims dims = *target;
  std::optional<int> inferred;
  for (int axis = 0; axis < std::ssize(dims); ++axis) {
    if (dims[axis] == 0 && axis < input.rank()) {
      dims[axis] = input.dim(axis);
    } else if (dims[axis] == -1 && !inferred) {
      inferred = axis;
      dims[axis] = 1;
    } else if (dims[axis].constant().value_or(1) < 1) {
      node.FailValue("dims", node.Spell(*target),
                     "positive sizes, one -1 at most, and 0 only where the input has a dimension");
      return;
    }
  }
  const std::optional<Dim> rest = Volume(input->dims).DividedBy(Volume(dims));
  if (!rest || (!inferred && *rest != 1)) {
    node.Fail(Reason::kShapeMismatch, "dims",
              absl::StrCat("element counts differ: ", node.Label(input), " is ",
                           node.Spell(input->dims), ", dims is ", node.Spell(*target)));
    return;
  }
  if (inferred) dims[*inferred] = *rest;
  node.ProduceFrom(input, dims);
}

}  // namespace kernelwire
