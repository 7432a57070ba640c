#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "base/lru_cache.h"
#include "server/engine/admission/quota.h"
#include "server/engine/plans/graph_registry.h"
#include "server/plan/bound_plan.h"

namespace kernelwire {

// The plans that one ExecuteStream RPC used last. Their ids work on it even after the server's
// caches have dropped them.
class PinnedPlans {
 public:
  static constexpr size_t kCapacity = 32;

  // Null if it is not pinned. The result is valid until the next call.
  const NamedPlan* Find(std::string_view graph_id) {
    const Pinned* pinned = plans_.Find(graph_id);
    return pinned == nullptr ? nullptr : &pinned->named;
  }

  // Does nothing if the tenant has no room for its host memory in `quota`.
  void Pin(const NamedPlan& named, Quota& quota, std::string_view tenant) {
    if (Find(named.graph->id()) != nullptr) return;
    if (std::cmp_equal(plans_.size(), kCapacity)) plans_.PopOldest();
    absl::StatusOr<Quota::Share> host_bytes = quota.Take(tenant, EstimateBytes(named));
    if (host_bytes.ok()) plans_.Insert(named.graph->id(), {named, *std::move(host_bytes)});
  }

 private:
  struct Pinned {
    NamedPlan named;
    Quota::Share host_bytes;
  };

  LruCache<std::string, Pinned> plans_;  // By graph id.
};

}  // namespace kernelwire
