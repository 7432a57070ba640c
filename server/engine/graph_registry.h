#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "graph/graph.h"

namespace kernelwire {

// The most recently used graphs, by tenant and id. Thread-safe.
class GraphRegistry {
 public:
  GraphRegistry(int64_t max_graphs, int64_t max_bytes)
      : max_graphs_(max_graphs), max_bytes_(max_bytes) {}

  // The newest graph stays whatever its size.
  void Add(std::string_view tenant, std::shared_ptr<const Graph> graph, int64_t size_bytes);
  // Null if it is unknown or forgotten.
  std::shared_ptr<const Graph> Find(std::string_view tenant, std::string_view id);

 private:
  struct Entry {
    std::string tenant;
    std::shared_ptr<const Graph> graph;
    int64_t size_bytes = 0;
  };
  using Entries = std::list<Entry>;
  using Key = std::pair<std::string_view, std::string_view>;  // Points into its entry.

  const int64_t max_graphs_;
  const int64_t max_bytes_;

  absl::Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);  // Most recent first.
  absl::flat_hash_map<Key, Entries::iterator> index_ ABSL_GUARDED_BY(mutex_);
  int64_t size_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kernelwire
