// The way of an ExecuteRequest to the scheduler.

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "graph/validate/fault.h"
#include "server/engine/engine.h"
#include "server/engine/execution/execution.h"

namespace kernelwire {
namespace {

bool UsesLease(const v1::ExecuteRequest& request) {
  return request.has_bound_plan_id() ||
         std::ranges::any_of(request.bindings(), &v1::Binding::has_resident);
}

absl::Status CheckCost(const Cost& cost, const Limits& limits) {
  const auto check = [&limits](double amount, std::string_view unit, Limit limit) {
    if (amount <= static_cast<double>(limits.*limit)) return absl::OkStatus();
    return Refuse(
        Reason::kLimitExceeded, "",
        absl::StrFormat("the call takes about %.0f %s; %s", amount, unit, limits.Describe(limit)));
  };
  ABSL_RETURN_IF_ERROR(check(cost.operations, "operations", &Limits::max_call_operations));
  return check(cost.bytes, "bytes of reads and writes", &Limits::max_call_bytes);
}

}  // namespace

struct Engine::Call {
  Caller caller;
  Ticket ticket;               // Null for a call of the engine's own.
  v1::ExecuteRequest request;  // Until the execution takes it.
  PinnedPlans* pins = nullptr;
  absl::AnyInvocable<void(int64_t)> ordered;
  Done<v1::ExecuteResponse> done;

  Execution::Clock::time_point admitted = Execution::Clock::now();
  Model* model = nullptr;
  bool wants_timings = false;  // A call to a model is timed in any case, for its statistics.
  Compiled compiled;
  std::shared_ptr<const BoundPlan> bound;
  std::unique_ptr<v1::ExecuteResponse> response = std::make_unique<v1::ExecuteResponse>();
  std::unique_ptr<Execution> execution;
  Cost cost;
};

void Engine::Execute(const Caller& caller, v1::ExecuteRequest request,
                     Done<v1::ExecuteResponse> done) {
  ExecuteInOrder(caller, std::move(request), nullptr, [](int64_t) {}, std::move(done));
}

void Engine::ExecuteInOrder(const Caller& caller, v1::ExecuteRequest request, PinnedPlans* pins,
                            absl::AnyInvocable<void(int64_t)> ordered,
                            Done<v1::ExecuteResponse> done) {
  Ticket ticket = Admit(
      caller,
      {.bytes = static_cast<int64_t>(request.ByteSizeLong()), .for_lease = UsesLease(request)},
      done);
  if (!ticket) return ordered(0);
  Advance(std::make_unique<Call>(Call{.caller = caller,
                                      .ticket = std::move(ticket),
                                      .request = std::move(request),
                                      .pins = pins,
                                      .ordered = std::move(ordered),
                                      .done = std::move(done)}),
          /*may_compile=*/false);
}

void Engine::ExecuteOwn(Model& model, const Caller& caller, Caller::Clock::time_point admitted,
                        v1::ExecuteRequest request, Done<v1::ExecuteResponse> done) {
  Advance(std::make_unique<Call>(Call{.caller = caller,
                                      .request = std::move(request),
                                      .ordered = [](int64_t) {},
                                      .done = std::move(done),
                                      .admitted = admitted,
                                      .model = &model}),
          /*may_compile=*/false);
}

void Engine::Advance(std::unique_ptr<Call> call, bool may_compile) {
  const absl::StatusOr<bool> prepared = Prepare(*call, may_compile);
  if (prepared.ok() && !*prepared) {
    const Graph* const graph = call->compiled.named.graph.get();
    const Seconds estimate = graph ? CompileTime(*graph) : CompileTime(call->request.graph());
    const std::string tenant = call->caller.tenant;
    return compile_threads_.Post(tenant, estimate, [this, call = std::move(call)]() mutable {
      Advance(std::move(call), /*may_compile=*/true);
    });
  }
  call->bound = nullptr;
  const Ticket ticket = call->ticket;  // Keeps the engine from being idle until the end.
  auto ordered = std::move(call->ordered);
  if (call->model != nullptr && ticket != nullptr) {
    const Sizes sizes = prepared.ok() ? call->execution->sizes() : Sizes();
    call->done =
        call->model->Counting(call->admitted, sizes, call->wants_timings, std::move(call->done));
  }
  if (!prepared.ok()) {
    call->execution = nullptr;
    call->done(prepared.status());
    return ordered(0);
  }
  const int64_t reply_bytes = call->execution->reply_bytes();
  ScheduleOrBatch(std::move(call));
  ordered(reply_bytes);
}

void Engine::ScheduleOrBatch(std::unique_ptr<Call> call) {
  Batcher* const batcher = call->model && call->ticket ? call->model->batcher() : nullptr;
  std::optional<BatchLayout::Member> member;
  if (batcher != nullptr) {
    member = batcher->layout().AsMember(call->execution->request(), call->execution->sizes());
  }
  if (!member) return Schedule(*call, std::move(call->done));

  Batcher::Call waiting{.caller = call->caller,
                        .admitted = call->admitted,
                        .member = *std::move(member),
                        .done = std::move(call->done)};
  waiting.run_alone = [this, call = std::move(call)](Batcher::Answer done) {
    Schedule(*call, std::move(done));
  };
  batcher->Submit(std::move(waiting));
}

void Engine::Schedule(Call& call, Done<v1::ExecuteResponse> done) {
  auto answer = [model = call.model, response = std::move(call.response),
                 done = std::move(done)](absl::Status status) mutable {
    if (status.ok() && model != nullptr) model->CountLaunch();
    status.ok() ? done(std::move(*response)) : done(std::move(status));
  };
  scheduler_.Submit(call.caller, std::move(call.execution), call.cost, std::move(answer));
}

absl::StatusOr<bool> Engine::Prepare(Call& call, bool may_compile) {
  ABSL_RETURN_IF_ERROR(call.caller.GivenUp());
  const NamedPlan& named = call.compiled.named;

  if (call.execution == nullptr) {
    ABSL_ASSIGN_OR_RETURN(const bool found, FindPlan(call, may_compile));
    if (!found) return false;
    if (call.pins != nullptr && call.bound == nullptr) {
      call.pins->Pin(named, pinned_plan_bytes_, call.caller.tenant);
    }
    if (call.request.has_graph()) call.response->set_graph_id(named.graph->id());
    call.response->set_cache_hit(call.compiled.cache_hit);

    call.execution = std::make_unique<Execution>(
        named, call.bound, std::move(call.request),
        Execution::Context{.response = *call.response,
                           .times = call_times_,
                           .admitted = call.admitted,
                           .separate_buffers = options_.pool.exact_allocations});
    const auto find = [&](std::string_view id, std::string_view field) {
      return leases_.FindTensor(call.caller.tenant, id, field);
    };
    ABSL_RETURN_IF_ERROR(call.execution->Bind(find, options_.limits.max_message_bytes));
    call.cost = named.plan->cost(call.execution->sizes());
    ABSL_RETURN_IF_ERROR(CheckCost(call.cost, options_.limits));
    if (call.ticket) ABSL_RETURN_IF_ERROR(call.ticket->AddBytes(call.execution->reply_bytes()));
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
  v1::ExecuteRequest& request = call.request;
  const std::string_view tenant = call.caller.tenant;

  if (request.has_graph()) {
    if (!may_compile && !IsTiny(request.graph())) return false;
    ABSL_ASSIGN_OR_RETURN(call.compiled, compiler_.Compile(tenant, request.graph()));
    return true;
  }
  if (request.has_model()) {
    ABSL_ASSIGN_OR_RETURN(call.model, FindModel(request.model()));
  }
  if (call.model != nullptr) {
    call.wants_timings = request.return_timings();
    request.set_return_timings(true);
    call.bound = call.model->bound();
  } else if (request.has_bound_plan_id()) {
    ABSL_ASSIGN_OR_RETURN(call.bound, leases_.FindBoundPlan(tenant, request.bound_plan_id()));
  }
  if (call.bound != nullptr) {
    call.compiled.named = call.bound->named();
    compiler_.CountPinnedHit();
    return true;
  }
  if (!request.has_graph_id()) {
    return Refuse(Reason::kAttributeNotSet, "plan",
                  "the call needs a graph, a graph_id, a bound_plan_id or a model");
  }
  if (const NamedPlan* pinned = call.pins ? call.pins->Find(request.graph_id()) : nullptr) {
    call.compiled.named = *pinned;
    compiler_.CountPinnedHit();
    return true;
  }

  NamedPlan& named = call.compiled.named;
  ABSL_ASSIGN_OR_RETURN(named.graph, compiler_.FindGraph(tenant, request.graph_id()));
  named.plan = compiler_.FindPlan(tenant, *named.graph);
  if (named.plan != nullptr) return true;
  if (!may_compile && !IsTiny(*named.graph)) return false;
  ABSL_ASSIGN_OR_RETURN(call.compiled, compiler_.Compile(tenant, named.graph));
  return true;
}

}  // namespace kernelwire
