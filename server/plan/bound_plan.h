#pragma once

#include <memory>
#include <span>
#include <vector>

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
class BoundPlan {
 public:
  static absl::StatusOr<std::shared_ptr<const BoundPlan>> Create(NamedPlan named,
                                                                 const v1::BindRequest& request,
                                                                 Bindings::FindResident find);
  BoundPlan(NamedPlan named, Bindings fixed);

  const NamedPlan& named() const { return named_; }
  const Bindings& fixed() const { return fixed_; }
  // The tensors that each call must still bind, in the graph's order.
  std::span<const TensorId> open_inputs() const { return open_inputs_; }
  std::span<const TensorId> open_outputs() const { return open_outputs_; }

 private:
  NamedPlan named_;
  Bindings fixed_;
  std::vector<TensorId> open_inputs_;
  std::vector<TensorId> open_outputs_;
};

}  // namespace kernelwire
