#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/container/node_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "base/lru_cache.h"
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
  // By id, and weighed in bytes.
  using TenantGraphs = LruCache<std::string, std::shared_ptr<const Graph>>;

  // The tenant with the most graphs, or the most bytes if that is the limit exceeded. The graph
  // just added to `newest` is never evicted. Null if there is no other graph.
  TenantGraphs* Fullest(const TenantGraphs& newest) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t max_graphs_;
  const int64_t max_bytes_;

  absl::Mutex mutex_;
  absl::node_hash_map<std::string, TenantGraphs> tenants_ ABSL_GUARDED_BY(mutex_);
  int64_t graphs_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t size_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kernelwire
