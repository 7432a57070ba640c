#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/admission/quota.h"
#include "server/engine/plans/graph_registry.h"
#include "server/plan/bound_plan.h"

namespace kernelwire {

// The plans that one stream used last. Their ids work on it even after the server's caches have
// dropped them.
class PinnedPlans {
 public:
  static constexpr size_t kCapacity = 32;

  // Null if it is not pinned. The result is valid until the next call.
  const NamedPlan* Find(std::string_view graph_id) {
    const auto found = std::ranges::find_if(
        plans_, [graph_id](const Pinned& each) { return each.named.graph->id() == graph_id; });
    if (found == plans_.end()) return nullptr;
    std::rotate(plans_.begin(), found, found + 1);
    return &plans_.front().named;
  }

  // Unless the tenant has no room for its host memory in `quota`.
  void Pin(const NamedPlan& named, Quota& quota, std::string_view tenant) {
    if (Find(named.graph->id()) != nullptr) return;
    if (plans_.size() == kCapacity) plans_.pop_back();
    absl::StatusOr<Quota::Share> host_bytes = quota.Take(tenant, EstimateBytes(named));
    if (host_bytes.ok()) plans_.insert(plans_.begin(), Pinned{named, *std::move(host_bytes)});
  }

 private:
  struct Pinned {
    NamedPlan named;
    Quota::Share host_bytes;
  };

  std::vector<Pinned> plans_;  // Most recent first.
};

}  // namespace kernelwire
