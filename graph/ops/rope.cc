#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/sequences.h"

namespace kernelwire {

void ResolveRope(NodeContext& node) {
  const Arg x = node.Input("x");
  const Arg cos = node.Input("cos");
  const Arg sin = node.Input("sin");
  const Arg positions = node.Input("positions");
  for (const Arg& arg : {x, cos, sin}) node.ExpectFloat(arg);
  node.ExpectIndexType(positions);
  const Arg y = node.Produce("y", x->dims);
  node.ExpectFloat(y);
  InheritSequences(x, y);

  if (x.rank() != 3 && x.rank() != 4) {
    node.FailDims(x, "[batch, seq, heads, head_dim] or [tokens, heads, head_dim]");
    return;
  }
  if (cos->dims != sin->dims) node.FailPair("tables", cos, sin);
  node.ExpectAtMost("cos", "rotated size, twice the last dimension of cos,", 2 * cos.dim(-1),
                    x.dim(-1));
  Dims rows(x->dims.begin(), x->dims.end() - 2);
  if (positions) {
    node.ExpectRank(cos, 2, "[max_positions, pairs], as there are positions");
    node.ExpectBroadcastsTo(positions, rows);
  } else {
    rows.push_back(cos.dim(-1));
    node.ExpectBroadcastsTo(cos, rows);
  }
}

}  // namespace kernelwire
