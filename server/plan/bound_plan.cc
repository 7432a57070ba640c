#include "server/plan/bound_plan.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "absl/status/status_macros.h"

namespace kernelwire {
namespace {

// Those of `wishes` that are fixed, and whose bytes no other view reads in another order.
std::vector<Repacking> FeasibleRepackings(std::span<const Repacking> wishes,
                                          const Bindings& fixed) {
  struct Use {
    const std::byte* begin;
    const std::byte* end;
    const Repacking* wish;
  };
  std::vector<Use> uses;
  for (size_t i = 0; i < fixed.viewers().size(); ++i) {
    const std::span<const std::byte> bytes = fixed.footprint().views()[i].bytes();
    if (bytes.empty()) continue;
    uses.push_back(
        {bytes.data(), bytes.data() + bytes.size(), FindRepacking(wishes, fixed.viewers()[i])});
  }
  std::ranges::sort(uses, {}, &Use::begin);

  std::vector<Repacking> feasible;
  for (auto first = uses.begin(), next = first; first != uses.end(); first = next) {
    // A run of views that overlap.
    for (const std::byte* end = first->end; next != uses.end() && next->begin < end; ++next) {
      end = std::max(end, next->end);
    }
    const auto agrees = [&](const Use& use) {
      return use.wish != nullptr && use.begin == first->begin &&
             use.wish->matrices == first->wish->matrices;
    };
    if (!std::all_of(first, next, agrees)) continue;
    for (const Use& use : std::span(first, next)) feasible.push_back(*use.wish);
  }
  std::ranges::sort(feasible, {}, &Repacking::tensor);
  return feasible;
}

}  // namespace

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
  const std::vector<Repacking> repackings = FeasibleRepackings(named.plan->repackings(), fixed);
  auto declared = std::make_shared<const BoundPlan>(named, std::move(fixed));
  if (repackings.empty()) return declared;
  absl::StatusOr<std::shared_ptr<const Plan>> plan = named.plan->Repacked(*named.graph, repackings);
  if (!plan.ok()) return declared;
  return std::make_shared<const BoundPlan>(NamedPlan{named.graph, *std::move(plan)},
                                           declared->fixed().Repacked(repackings), declared);
}

BoundPlan::BoundPlan(NamedPlan named, Bindings fixed, std::shared_ptr<const BoundPlan> as_declared)
    : named_(std::move(named)), fixed_(std::move(fixed)), as_declared_(std::move(as_declared)) {
  for (const ResidentView& view : fixed_.footprint().views()) {
    if (view.repacked) repacked_ids_.insert(view.tensor->id);
  }
  for (const TensorId tensor : named_.graph->inputs()) {
    if (!fixed_.is_bound(tensor)) open_inputs_.push_back(tensor);
  }
  for (const TensorId tensor : named_.graph->outputs()) {
    if (!fixed_.is_bound(tensor)) open_outputs_.push_back(tensor);
  }
}

bool BoundPlan::SharesWeightsWith(const v1::ExecuteRequest& request) const {
  return std::ranges::any_of(request.bindings(), [this](const v1::Binding& binding) {
    return binding.has_resident() && repacked_ids_.contains(binding.resident().tensor_id());
  });
}

}  // namespace kernelwire
