#include <bitset>
#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"

namespace kernelwire {

void ResolveTranspose(NodeContext& node) {
  v1::Transpose& op = *node.proto().mutable_transpose();
  const Arg input = node.Input("input");
  if (op.permutation().empty()) {
    node.Fail(Reason::kAttributeNotSet, "permutation", "permutation is not set");
    return;
  }
  if (op.permutation_size() != input.rank()) {
    node.FailValue("permutation", absl::StrCat("a list of ", op.permutation_size()),
                   absl::StrCat(input.rank(), ", the rank of ", node.Label(input)));
    return;
  }
  std::bitset<kMaxRank> is_taken;
  Dims dims;
  for (int i = 0; i < input.rank(); ++i) {
    const std::string field = absl::StrCat("permutation[", i, "]");
    const std::optional<int> axis = node.Axis(field, op.permutation(i), input);
    if (!axis) return;
    if (is_taken[*axis]) {
      node.FailValue(field, op.permutation(i), "each axis once");
      return;
    }
    is_taken.set(*axis);
    op.set_permutation(i, *axis);
    dims.push_back(input.dim(*axis));
  }
  node.ProduceFrom(input, dims);
}

}  // namespace kernelwire
