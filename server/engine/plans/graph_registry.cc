#include "server/engine/plans/graph_registry.h"

#include <iterator>
#include <utility>
#include <vector>

namespace kernelwire {

// It has two forms of each tensor and node, and two copies of each tensor's name.
int64_t EstimateBytes(const Graph& graph) {
  int64_t bytes = 1024 * (std::ssize(graph.tensors()) + std::ssize(graph.nodes()));
  for (TensorId tensor = 0; tensor < std::ssize(graph.tensors()); ++tensor) {
    bytes += 2 * std::ssize(graph.descriptor(tensor).name());
  }
  for (const v1::Node& node : graph.nodes()) bytes += static_cast<int64_t>(node.ByteSizeLong());
  return bytes;
}

int64_t EstimateBytes(const NamedPlan& named) {
  return EstimateBytes(*named.graph) + named.plan->size_bytes();
}

void GraphRegistry::Add(std::string_view tenant, std::shared_ptr<const Graph> graph) {
  const int64_t size_bytes = EstimateBytes(*graph);
  std::vector<std::shared_ptr<const Graph>> evicted;  // Outlives the lock: destruction can be slow.
  const absl::MutexLock lock(mutex_);
  TenantGraphs& own = tenants_[tenant];
  const std::string_view id = graph->id();
  if (own.Find(id) != nullptr) return;
  own.Insert(id, std::move(graph), size_bytes);
  size_bytes_ += size_bytes;
  ++graphs_;

  while (graphs_ > 1 && (graphs_ > max_graphs_ || size_bytes_ > max_bytes_)) {
    TenantGraphs& fullest = *Fullest(own);
    const int64_t bytes_before = fullest.weight();
    evicted.push_back(fullest.PopOldest());
    size_bytes_ -= bytes_before - fullest.weight();
    --graphs_;
  }
}

std::shared_ptr<const Graph> GraphRegistry::Find(std::string_view tenant, std::string_view id) {
  const absl::MutexLock lock(mutex_);
  const std::shared_ptr<const Graph>* graph = tenants_[tenant].Find(id);
  return graph == nullptr ? nullptr : *graph;
}

GraphRegistry::TenantGraphs* GraphRegistry::Fullest(const TenantGraphs& newest) {
  const auto held = [by_count = graphs_ > max_graphs_](const TenantGraphs& graphs) {
    return by_count ? graphs.size() : graphs.weight();
  };
  TenantGraphs* fullest = nullptr;
  for (auto& [tenant, graphs] : tenants_) {
    if (graphs.size() <= (&graphs == &newest ? 1 : 0)) continue;
    if (fullest == nullptr || held(graphs) > held(*fullest)) fullest = &graphs;
  }
  return fullest;
}

}  // namespace kernelwire
