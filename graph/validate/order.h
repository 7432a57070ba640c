#pragma once

#include <vector>

#include "graph/validate/fault_list.h"
#include "graph/validate/topology.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire {

// The indices of all nodes and tensors, in an order that follows the graph's structure and not its
// names, its uids or the order of its tensors.
struct Order {
  // Reports cycles.
  static Order Of(const v1::Graph& graph, const Topology& topology, FaultList& faults);

  // Depth first from the nodes that nothing waits for, so each runs just before it is needed.
  std::vector<int> nodes;
  // By first use.
  std::vector<int> tensors;
};

}  // namespace kernelwire
