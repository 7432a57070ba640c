#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "graph/ir/graph.h"
#include "kernelwire/v1/service.pb.h"
#include "server/plan/bindings.h"
#include "server/plan/plan.h"

namespace kernelwire {

// A plan, and the graph whose tensor names its callers use. Graphs that differ only in names share
// a plan.
struct NamedPlan {
  std::shared_ptr<const Graph> graph;
  std::shared_ptr<const Plan> plan;
};

// A plan and the resident tensors that are fixed to it, all of which it keeps alive. Immutable.
//
// Its plan may read weights repacked. Their views say so, and the scheduler then has them
// transposed in place before a call runs.
class BoundPlan {
 public:
  static absl::StatusOr<std::shared_ptr<const BoundPlan>> Create(NamedPlan named,
                                                                 const v1::BindRequest& request,
                                                                 Bindings::FindResident find);
  BoundPlan(NamedPlan named, Bindings fixed,
            std::shared_ptr<const BoundPlan> as_declared = nullptr);

  // The same without repacking, or null if it repacks nothing.
  std::shared_ptr<const BoundPlan> as_declared() const { return as_declared_; }
  // Whether the call binds a resident tensor that this plan repacks a part of. It then runs
  // as_declared(), since no memory is in two orders at once.
  bool SharesWeightsWith(const v1::ExecuteRequest& request) const;

  const NamedPlan& named() const { return named_; }
  const Bindings& fixed() const { return fixed_; }
  // The tensors that each call must still bind, in the graph's order.
  std::span<const TensorId> open_inputs() const { return open_inputs_; }
  std::span<const TensorId> open_outputs() const { return open_outputs_; }

 private:
  NamedPlan named_;
  Bindings fixed_;
  std::shared_ptr<const BoundPlan> as_declared_;
  absl::flat_hash_set<std::string_view> repacked_ids_;
  std::vector<TensorId> open_inputs_;
  std::vector<TensorId> open_outputs_;
};

}  // namespace kernelwire
