#include "server/plan/bound_plan.h"

#include <utility>

#include "absl/status/status_macros.h"

namespace kernelwire {

absl::StatusOr<std::shared_ptr<const BoundPlan>> BoundPlan::Create(NamedPlan named,
                                                                   const v1::BindRequest& request,
                                                                   Bindings::FindResident find) {
  Bindings fixed(*named.graph);
  for (int index = 0; index < request.bindings_size(); ++index) {
    ABSL_ASSIGN_OR_RETURN(const BindingSite site, fixed.Add(request.bindings(index), index, find));
    if (!request.bindings(index).has_resident()) {
      return site.Refuse(Reason::kInvalidBinding, "",
                         "only resident tensors can be fixed; upload it, or send it in each call");
    }
  }
  return std::make_shared<const BoundPlan>(std::move(named), std::move(fixed));
}

BoundPlan::BoundPlan(NamedPlan named, Bindings fixed)
    : named_(std::move(named)), fixed_(std::move(fixed)) {
  for (const TensorId tensor : named_.graph->inputs()) {
    if (!fixed_.is_bound(tensor)) open_inputs_.push_back(tensor);
  }
  for (const TensorId tensor : named_.graph->outputs()) {
    if (!fixed_.is_bound(tensor)) open_outputs_.push_back(tensor);
  }
}

}  // namespace kernelwire
