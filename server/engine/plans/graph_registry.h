#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "graph/ir/graph.h"
#include "server/plan/bound_plan.h"

namespace kernelwire {

// About how much host memory it holds.
int64_t EstimateBytes(const Graph& graph);
// Counted as if nothing else shared its graph or its plan.
int64_t EstimateBytes(const NamedPlan& named);

// The most recently used graphs, by tenant and id. The tenant that holds the most makes room, so
// one that sends many graphs forgets only its own. Thread-safe.
class GraphRegistry {
 public:
  GraphRegistry(int64_t max_graphs, int64_t max_bytes)
      : max_graphs_(max_graphs), max_bytes_(max_bytes) {}

  // The newest graph stays whatever its size.
  void Add(std::string_view tenant, std::shared_ptr<const Graph> graph);
  // Null if it is unknown or forgotten.
  std::shared_ptr<const Graph> Find(std::string_view tenant, std::string_view id);

 private:
  struct Entry {
    std::shared_ptr<const Graph> graph;
    int64_t size_bytes = 0;
  };
  using Entries = std::list<Entry>;
  struct Shelf {
    // Also marks it as used.
    const Entry* Find(std::string_view id);

    Entries entries;                                                 // Most recent first.
    absl::flat_hash_map<std::string_view, Entries::iterator> index;  // Keys point into entries.
    int64_t size_bytes = 0;
  };

  // The shelf that holds the most of what is short, leaving out the newest graph. Null if none.
  Shelf* Fullest(const Shelf& newest) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t max_graphs_;
  const int64_t max_bytes_;

  absl::Mutex mutex_;
  absl::node_hash_map<std::string, Shelf> shelves_ ABSL_GUARDED_BY(mutex_);  // By tenant.
  int64_t graphs_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t size_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kernelwire
