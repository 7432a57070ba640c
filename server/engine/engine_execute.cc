// The way of an ExecuteRequest to the scheduler.

#include <memory>
#include <utility>

#include "absl/status/status_macros.h"
#include "graph/fault.h"
#include "server/engine/engine.h"
#include "server/engine/execution.h"

namespace kernelwire {

struct Engine::Call {
  Caller caller;
  Ticket ticket;
  v1::ExecuteRequest request;  // Until the execution takes it.
  PinnedPlans* pins = nullptr;
  absl::AnyInvocable<void()> ordered;
  Done<v1::ExecuteResponse> done;

  Compiled compiled;
  std::shared_ptr<const BoundPlan> bound;
  std::unique_ptr<v1::ExecuteResponse> response = std::make_unique<v1::ExecuteResponse>();
  std::unique_ptr<Execution> execution;
};

void Engine::Execute(const Caller& caller, v1::ExecuteRequest request,
                     Done<v1::ExecuteResponse> done) {
  ExecuteInOrder(caller, std::move(request), nullptr, [] {}, std::move(done));
}

void Engine::ExecuteInOrder(const Caller& caller, v1::ExecuteRequest request, PinnedPlans* pins,
                            absl::AnyInvocable<void()> ordered, Done<v1::ExecuteResponse> done) {
  Ticket ticket = Admit(static_cast<int64_t>(request.ByteSizeLong()), done);
  if (!ticket) return ordered();
  Advance(std::make_unique<Call>(Call{.caller = caller,
                                      .ticket = std::move(ticket),
                                      .request = std::move(request),
                                      .pins = pins,
                                      .ordered = std::move(ordered),
                                      .done = std::move(done)}),
          /*may_compile=*/false);
}

void Engine::Advance(std::unique_ptr<Call> call, bool may_compile) {
  const absl::StatusOr<bool> prepared = Prepare(*call, may_compile);
  if (prepared.ok() && !*prepared) {
    return compile_threads_.Post([this, call = std::move(call)]() mutable {
      Advance(std::move(call), /*may_compile=*/true);
    });
  }
  call->bound = nullptr;
  if (prepared.ok()) {
    auto answer = [response = std::move(call->response),
                   done = std::move(call->done)](absl::Status status) mutable {
      status.ok() ? done(std::move(*response)) : done(std::move(status));
    };
    scheduler_.Submit(std::move(call->execution), call->caller.cancelled, std::move(answer));
  } else {
    call->execution = nullptr;
    call->done(prepared.status());
  }
  call->ordered();
}

absl::StatusOr<bool> Engine::Prepare(Call& call, bool may_compile) {
  if (call.caller.cancelled.stop_requested()) return Cancelled();
  const NamedPlan& named = call.compiled.named;

  if (call.execution == nullptr) {
    ABSL_ASSIGN_OR_RETURN(const bool found, FindPlan(call, may_compile));
    if (!found) return false;
    if (call.pins != nullptr && call.bound == nullptr) call.pins->Pin(named);
    if (call.request.has_graph()) call.response->set_graph_id(named.graph->id());
    call.response->set_cache_hit(call.compiled.cache_hit);

    call.execution = std::make_unique<Execution>(named, call.bound, std::move(call.request),
                                                 *call.response, options_.pool.exact_allocations);
    const auto find = [&](std::string_view id, std::string_view field) {
      return leases_.FindTensor(call.caller.tenant, id, field);
    };
    ABSL_RETURN_IF_ERROR(call.execution->Bind(find, options_.limits.max_message_bytes));
    ABSL_RETURN_IF_ERROR(call.ticket->AddBytes(call.execution->reply_bytes()));
  }

  std::shared_ptr<const Variant> variant = named.plan->FindVariant(call.execution->sizes());
  if (variant == nullptr) {
    if (!may_compile && !IsTiny(*named.graph)) return false;
    ABSL_ASSIGN_OR_RETURN(variant,
                          named.plan->GetOrPlanVariant(*named.graph, call.execution->sizes()));
  }
  call.execution->set_variant(std::move(variant));
  return true;
}

absl::StatusOr<bool> Engine::FindPlan(Call& call, bool may_compile) {
  const v1::ExecuteRequest& request = call.request;
  const std::string_view tenant = call.caller.tenant;

  if (request.has_graph()) {
    if (!may_compile && !IsTiny(request.graph())) return false;
    ABSL_ASSIGN_OR_RETURN(call.compiled, compiler_.Compile(tenant, request.graph()));
    return true;
  }
  if (request.has_bound_plan_id()) {
    ABSL_ASSIGN_OR_RETURN(call.bound, leases_.FindBoundPlan(tenant, request.bound_plan_id()));
    call.compiled.named = call.bound->named();
    compiler_.CountPinnedHit();
    return true;
  }
  if (!request.has_graph_id()) {
    return Refuse(Reason::kAttributeNotSet, "plan",
                  "the call needs a graph, a graph_id or a bound_plan_id");
  }
  if (const NamedPlan* pinned = call.pins ? call.pins->Find(request.graph_id()) : nullptr) {
    call.compiled.named = *pinned;
    compiler_.CountPinnedHit();
    return true;
  }

  ABSL_ASSIGN_OR_RETURN(auto graph, compiler_.FindGraph(tenant, request.graph_id()));
  if (std::shared_ptr<const Plan> plan = compiler_.FindPlan(*graph)) {
    call.compiled.named = {std::move(graph), std::move(plan)};
    return true;
  }
  if (!may_compile && !IsTiny(*graph)) return false;
  ABSL_ASSIGN_OR_RETURN(call.compiled, compiler_.Compile(std::move(graph)));
  return true;
}

}  // namespace kernelwire
