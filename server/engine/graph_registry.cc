#include "server/engine/graph_registry.h"

#include <iterator>

namespace kernelwire {

void GraphRegistry::Add(std::string_view tenant, std::shared_ptr<const Graph> graph,
                        int64_t size_bytes) {
  Entries forgotten;  // Outlives the lock: destroying a graph can be slow.
  const absl::MutexLock lock(mutex_);
  if (const auto known = index_.find(Key(tenant, graph->id())); known != index_.end()) {
    return entries_.splice(entries_.begin(), entries_, known->second);
  }
  entries_.push_front({std::string(tenant), std::move(graph), size_bytes});
  index_[Key(entries_.front().tenant, entries_.front().graph->id())] = entries_.begin();
  size_bytes_ += size_bytes;

  while (entries_.size() > 1 && (std::ssize(entries_) > max_graphs_ || size_bytes_ > max_bytes_)) {
    const auto oldest = std::prev(entries_.end());
    index_.erase(Key(oldest->tenant, oldest->graph->id()));
    size_bytes_ -= oldest->size_bytes;
    forgotten.splice(forgotten.end(), entries_, oldest);
  }
}

std::shared_ptr<const Graph> GraphRegistry::Find(std::string_view tenant, std::string_view id) {
  const absl::MutexLock lock(mutex_);
  const auto known = index_.find(Key(tenant, id));
  if (known == index_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, known->second);
  return known->second->graph;
}

}  // namespace kernelwire
