#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/sequences.h"

namespace kernelwire {

void ResolveSample(NodeContext& node) {
  const Arg logits = node.Input("logits");
  node.ExpectFloat(logits);
  node.ExpectAtLeast("logits", "vocabulary", logits.dim(-1), 1);
  node.ExpectAtMost("logits", "vocabulary", logits.dim(-1), INT32_MAX);
  Dims rows(logits->dims.begin(), logits->dims.end() - 1);
  if (rows.empty()) {
    ExpectNotRagged(node, logits);
    rows = {1};
  }
  for (const std::string_view field : {"temperature", "top_p", "min_p"}) {
    node.ExpectFloat(node.Input(field));
    node.ExpectOneOr(node.Input(field), rows);
  }
  for (const std::string_view field : {"top_k", "seed", "offset"}) {
    node.ExpectIndexType(node.Input(field));
    node.ExpectOneOr(node.Input(field), rows);
  }
  node.ExpectIndexType(node.Produce("tokens", rows, DataType::kInt64));
}

}  // namespace kernelwire
