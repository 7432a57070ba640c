#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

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
        plans_, [graph_id](const NamedPlan& named) { return named.graph->id() == graph_id; });
    if (found == plans_.end()) return nullptr;
    std::rotate(plans_.begin(), found, found + 1);
    return &plans_.front();
  }

  void Pin(const NamedPlan& named) {
    if (Find(named.graph->id()) != nullptr) return;
    if (plans_.size() == kCapacity) plans_.pop_back();
    plans_.insert(plans_.begin(), named);
  }

 private:
  std::vector<NamedPlan> plans_;  // Most recent first.
};

}  // namespace kernelwire
