#include "graph/validate/order.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "graph/ir/canonical_bytes.h"
#include "graph/ops/op_table.h"

namespace kernelwire {
namespace {

constexpr int kNone = Topology::kNone;

// A list of nodes for each node or tensor.
using NodeLists = std::vector<std::vector<int>>;

// Adds those who read `tensor`, directly or through views.
void AddReaders(const v1::Graph& graph, const Topology& topology, const NodeLists& readers,
                int tensor, std::vector<bool>& is_expanded, std::vector<int>& found) {
  for (std::vector<int64_t> aliases = {tensor}; !aliases.empty();) {
    const int64_t alias = aliases.back();
    aliases.pop_back();
    if (is_expanded[alias]) continue;
    is_expanded[alias] = true;
    for (const int reader : readers[alias]) {
      found.push_back(reader);
      if (!RuleOf(graph.nodes(reader)).is_view) continue;
      for (const Operand& operand : topology.nodes[reader].operands) {
        if (operand.is_output()) aliases.push_back(operand.tensor);
      }
    }
  }
}

// For each node, those that must run before it.
NodeLists Prerequisites(const v1::Graph& graph, const Topology& topology,
                        bool updates_await_views) {
  NodeLists prerequisites(topology.nodes.size());
  NodeLists readers(topology.tensors.size());
  for (int node = 0; node < graph.nodes_size(); ++node) {
    const auto wait_for = [&](int64_t tensor, bool is_reader) {
      const int producer = topology.tensors[tensor].producer;
      if (producer != kNone) prerequisites[node].push_back(producer);
      if (is_reader) readers[tensor].push_back(node);
    };
    for (const Operand& operand : topology.nodes[node].operands) {
      if (!operand.is_output()) wait_for(operand.tensor, operand.role != v1::OPERAND_ROLE_UPDATED);
      const int offsets = topology.tensors[operand.tensor].offsets;
      if (offsets != kNone) wait_for(offsets, true);
    }
  }
  std::vector<bool> is_expanded(topology.tensors.size());
  for (int tensor = 0; tensor < graph.tensors_size(); ++tensor) {
    const int updater = topology.tensors[tensor].updater;
    if (updater == kNone) continue;
    std::vector<int>& earlier = prerequisites[updater];
    if (updates_await_views) {
      AddReaders(graph, topology, readers, tensor, is_expanded, earlier);
    } else {
      earlier.insert(earlier.end(), readers[tensor].begin(), readers[tensor].end());
    }
  }
  return prerequisites;
}

void ReportCycle(const v1::Graph& graph, int node, int other, bool has_updates, FaultList& faults) {
  NodeScope(graph, node, faults)
      .Add(
          Reason::kInvalidGraph, "",
          absl::StrCat(
              "it is in a cycle: it must run both before and after ",
              other == node ? "itself" : EntryLabel("nodes", other, graph.nodes(other).name()),
              has_updates ? " (the readers of a tensor run before the node that updates it)" : ""));
}

std::vector<int> SortNodes(const v1::Graph& graph, const Topology& topology,
                           const NodeLists& prerequisites, FaultList& faults) {
  const bool has_updates = std::ranges::any_of(
      topology.tensors, [](const Topology::Tensor& tensor) { return tensor.updater != kNone; });
  std::vector<bool> is_awaited(prerequisites.size());
  for (const std::vector<int>& nodes : prerequisites) {
    for (const int node : nodes) is_awaited[node] = true;
  }

  enum class Mark : uint8_t { kNew, kOpen, kOpenInCycle, kDone };
  std::vector<Mark> marks(prerequisites.size(), Mark::kNew);
  std::vector<int> order;
  std::vector<std::pair<int, size_t>> stack;  // A node, and how many prerequisites it has visited.
  const auto visit = [&](int node) {
    if (marks[node] == Mark::kOpen) {
      ReportCycle(graph, node, stack.back().first, has_updates, faults);
      marks[node] = Mark::kOpenInCycle;
    } else if (marks[node] == Mark::kNew) {
      stack.emplace_back(node, 0);
      marks[node] = Mark::kOpen;
    }
  };
  // The second round reaches only cycles that lead nowhere.
  for (const bool awaited : {false, true}) {
    for (int root = 0; root < graph.nodes_size(); ++root) {
      if (is_awaited[root] == awaited) visit(root);
      while (!stack.empty()) {
        auto& [node, visited] = stack.back();
        if (visited < prerequisites[node].size()) {
          visit(prerequisites[node][visited++]);
          continue;
        }
        marks[node] = Mark::kDone;
        order.push_back(node);
        stack.pop_back();
      }
    }
  }
  return order;
}

std::string NamelessBytes(v1::Tensor tensor) {
  tensor.clear_uid();
  tensor.clear_name();
  tensor.clear_ragged_offset_uid();
  for (std::string& name : *tensor.mutable_dim_names()) name = name.empty() ? "" : "?";
  return CanonicalBytes().Add(tensor).bytes();
}

std::vector<int> SortTensors(const v1::Graph& graph, const Topology& topology,
                             const std::vector<int>& nodes) {
  std::vector<int> order;
  std::vector<bool> is_placed(topology.tensors.size());
  const auto place = [&](int tensor) {
    for (; tensor != kNone && !is_placed[tensor]; tensor = topology.tensors[tensor].offsets) {
      is_placed[tensor] = true;
      order.push_back(tensor);
    }
  };
  for (const int node : nodes) {
    for (const Operand& operand : topology.nodes[node].operands) {
      place(static_cast<int>(operand.tensor));
    }
  }
  std::vector<std::pair<std::string, int>> unused;
  for (int tensor = 0; tensor < graph.tensors_size(); ++tensor) {
    if (!is_placed[tensor]) unused.emplace_back(NamelessBytes(graph.tensors(tensor)), tensor);
  }
  std::ranges::sort(unused);
  for (const auto& [bytes, tensor] : unused) place(tensor);
  return order;
}

}  // namespace

Order Order::Of(const v1::Graph& graph, const Topology& topology, FaultList& faults) {
  Order order;
  // A view that is still read after its input's update has to be copied, so avoid that if possible.
  FaultList cycles;
  order.nodes = SortNodes(graph, topology,
                          Prerequisites(graph, topology, /*updates_await_views=*/true), cycles);
  if (cycles.count() > 0) {
    order.nodes = SortNodes(graph, topology,
                            Prerequisites(graph, topology, /*updates_await_views=*/false), faults);
  }
  order.tensors = SortTensors(graph, topology, order.nodes);
  return order;
}

}  // namespace kernelwire
