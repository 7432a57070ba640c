#include <optional>
#include <vector>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"

namespace kernelwire {

void ResolveConcatenate(NodeContext& node) {
  v1::Concatenate& op = *node.proto().mutable_concatenate();
  const std::vector<Arg> inputs = node.Inputs("inputs");
  const Arg& first = inputs.front();
  const std::optional<int> axis = node.Axis("axis", op.axis(), first);
  if (!axis) return;
  op.set_axis(*axis);

  Dims dims = first->dims;
  Dim total = 0;
  bool fits = true;
  for (const Arg& input : inputs) {
    if (input.rank() == first.rank()) dims[*axis] = input.dim(*axis);
    if (input->dims != dims) fits = node.FailPair("dimensions other than the axis", first, input);
    total = total + dims[*axis];
  }
  dims[*axis] = total;
  if (fits) node.ProduceFrom(first, dims);
}

}  // namespace kernelwire
