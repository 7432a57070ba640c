#include <vector>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/sequences.h"

namespace kernelwire {

void ResolveMergeAttention(NodeContext& node) {
  const std::vector<Arg> outputs = node.Inputs("partial_o");
  const std::vector<Arg> sums = node.Inputs("partial_lse");
  if (sums.size() != outputs.size()) {
    node.FailValue("partial_lse", absl::StrCat("a list of ", sums.size()),
                   absl::StrCat("one for each of the ", outputs.size(), " in partial_o"));
  }
  const Arg& first = outputs.front();
  if (first.rank() != 3 && first.rank() != 4) {
    node.FailDims(first, "[batch, q_len, heads, head_dim] or [tokens, heads, head_dim]");
    return;
  }
  Dims lse_dims = {first.dim(-2), first.dim(-3)};
  if (first.rank() == 4) lse_dims.insert(lse_dims.begin(), first.dim(0));
  for (const Arg& output : outputs) {
    node.ExpectFloat(output);
    node.ExpectDims(output, first->dims);
  }
  for (const Arg& sum : sums) {
    node.ExpectType(sum, DataType::kFloat32);
    node.ExpectDims(sum, lse_dims);
  }
  const Arg o = node.Produce("o", first->dims);
  node.ExpectFloat(o);
  InheritSequences(first, o);
  node.ExpectType(node.Produce("lse", lse_dims, DataType::kFloat32), DataType::kFloat32);
}

}  // namespace kernelwire
