#include "server/engine/plans/graph_registry.h"

#include <iterator>
#include <utility>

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

const GraphRegistry::Entry* GraphRegistry::Shelf::Find(std::string_view id) {
  const auto known = index.find(id);
  if (known == index.end()) return nullptr;
  entries.splice(entries.begin(), entries, known->second);
  return &entries.front();
}

void GraphRegistry::Add(std::string_view tenant, std::shared_ptr<const Graph> graph) {
  const int64_t size_bytes = EstimateBytes(*graph);
  Entries forgotten;  // Outlives the lock: destroying a graph can be slow.
  const absl::MutexLock lock(mutex_);
  Shelf& shelf = shelves_[tenant];
  if (shelf.Find(graph->id()) != nullptr) return;
  shelf.entries.push_front({std::move(graph), size_bytes});
  shelf.index[shelf.entries.front().graph->id()] = shelf.entries.begin();
  shelf.size_bytes += size_bytes;
  size_bytes_ += size_bytes;
  ++graphs_;

  while (graphs_ > 1 && (graphs_ > max_graphs_ || size_bytes_ > max_bytes_)) {
    Shelf& fullest = *Fullest(shelf);
    const auto oldest = std::prev(fullest.entries.end());
    fullest.index.erase(oldest->graph->id());
    fullest.size_bytes -= oldest->size_bytes;
    size_bytes_ -= oldest->size_bytes;
    --graphs_;
    forgotten.splice(forgotten.end(), fullest.entries, oldest);
  }
}

std::shared_ptr<const Graph> GraphRegistry::Find(std::string_view tenant, std::string_view id) {
  const absl::MutexLock lock(mutex_);
  const Entry* entry = shelves_[tenant].Find(id);
  return entry == nullptr ? nullptr : entry->graph;
}

GraphRegistry::Shelf* GraphRegistry::Fullest(const Shelf& newest) {
  const auto held = [by_count = graphs_ > max_graphs_](const Shelf& shelf) {
    return by_count ? std::ssize(shelf.entries) : shelf.size_bytes;
  };
  Shelf* fullest = nullptr;
  for (auto& [tenant, shelf] : shelves_) {
    if (shelf.entries.size() <= (&shelf == &newest ? 1U : 0U)) continue;
    if (fullest == nullptr || held(shelf) > held(*fullest)) fullest = &shelf;
  }
  return fullest;
}

}  // namespace kernelwire
