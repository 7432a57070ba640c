#include "server/plan/explain.h"

namespace kernelwire {

v1::Explanation Explain(const Graph& graph, const Variant& variant) {
  v1::Explanation explanation;
  explanation.set_workspace_bytes(variant.workspace_bytes());
  for (const Choice& choice : variant.choices()) {
    v1::Explanation::Step& step = *explanation.add_steps();
    for (const NodeId node : choice.nodes) step.add_nodes(graph.NodeLabel(node));
    step.set_kernel(choice.kernel);
    step.mutable_notes()->Assign(choice.notes.begin(), choice.notes.end());
  }
  return explanation;
}

}  // namespace kernelwire
