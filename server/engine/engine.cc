#include "server/engine/engine.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "graph/validate/fault.h"
#include "server/engine/generate/leased_generator.h"

namespace kernelwire {
namespace {

// Of a saved model, whose graph has been validated and compiled already.
constexpr Seconds kExplainTime{0.01};

absl::Status ShuttingDown() {
  return Refuse(Reason::kShuttingDown, "", "the server is shutting down");
}

int64_t SizeOf(const google::protobuf::MessageLite& message) {
  return static_cast<int64_t>(message.ByteSizeLong());
}

bool UsesLease(const v1::ExecuteRequest& request) {
  return request.has_bound_plan_id() ||
         std::ranges::any_of(request.bindings(), &v1::Binding::has_resident);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(Device& device, Options options) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<StreamPool> pool, StreamPool::Create(device, options.pool));
  return absl::WrapUnique(new Engine(device, std::move(options), std::move(pool)));
}

Engine::Engine(const Device& device, Options options, std::unique_ptr<StreamPool> pool)
    : options_(std::move(options)),
      executor_(device, std::move(pool), options_.limits, copy_threads_, compile_threads_),
      admission_(options_.limits),
      plans_(device.info(), options_.plan, options_.limits),
      generation_{plans_, executor_, copy_threads_, generation_metrics_, options_.speculation},
      tensors_(admission_, executor_, copy_threads_, options_.limits, options_.clock),
      loader_(generation_, options_.models),
      models_(plans_, executor_),
      copy_threads_(options_.copy_threads),
      compile_threads_(options_.compile_threads, options_.limits) {}

void Engine::Compile(const Caller& caller, v1::CompileRequest request,
                     Done<v1::CompileResponse> done) {
  if (!admission_.Admit(caller.tenant, {.bytes = SizeOf(request)}, done)) return;
  const bool is_model = !request.model().empty();
  if (!is_model && IsTiny(request.graph())) return done(plans_.Describe(caller.tenant, request));
  const Seconds estimate = is_model ? kExplainTime : CompileTime(request.graph());
  auto describe = [this, is_model, tenant = caller.tenant, request = std::move(request)] {
    return is_model ? models_.Describe(request) : plans_.Describe(tenant, request);
  };
  compile_threads_.Run(caller, estimate, std::move(describe), std::move(done));
}

void Engine::Bind(const Caller& caller, v1::BindRequest request, Done<v1::BindResponse> done) {
  const Admission::Request charge = {.bytes = SizeOf(request), .for_lease = true};
  if (!admission_.Admit(caller.tenant, charge, done)) return;
  const Seconds estimate = plans_.CompileTimeFor(caller.tenant, request);
  if (request.has_generation()) {
    auto bind = [this, caller, request = std::move(request), done = std::move(done)]() mutable {
      BindGenerator(generation_, tensors_, options_.limits, caller, request, std::move(done));
    };
    return compile_threads_.Post(caller.tenant, estimate, std::move(bind));
  }
  auto bind = [this, caller, request = std::move(request)]() -> absl::StatusOr<v1::BindResponse> {
    ABSL_RETURN_IF_ERROR(tensors_.leases().Check(caller.tenant, request.lease_id(), "lease_id"));
    ABSL_ASSIGN_OR_RETURN(Compiled compiled, plans_.Compile(caller.tenant, request));
    return tensors_.Bind(caller, std::move(compiled.named), request);
  };
  compile_threads_.Run(caller, estimate, std::move(bind), std::move(done));
}

void Engine::Execute(const Caller& caller, v1::ExecuteRequest request,
                     Done<v1::ExecuteResponse> done) {
  ExecuteInOrder(caller, std::move(request), nullptr, [](int64_t) {}, std::move(done));
}

void Engine::ExecuteInOrder(const Caller& caller, v1::ExecuteRequest request, PinnedPlans* pins,
                            Call::Ordered ordered, Done<v1::ExecuteResponse> done) {
  std::shared_ptr<Admission::Ticket> ticket = admission_.Admit(
      caller.tenant, {.bytes = SizeOf(request), .for_lease = UsesLease(request)}, done);
  if (!ticket) return ordered(0);
  Dispatch(std::make_unique<Call>(Call{.caller = caller,
                                       .request = std::move(request),
                                       .done = std::move(done),
                                       .ticket = std::move(ticket),
                                       .ordered = std::move(ordered)}),
           pins);
}

void Engine::Dispatch(std::unique_ptr<Call> call, PinnedPlans* pins) {
  if (absl::Status given_up = call->caller.GivenUp(); !given_up.ok()) return call->Fail(given_up);
  const std::string& tenant = call->caller.tenant;
  const v1::ExecuteRequest& request = call->request;
  const auto find = [&](std::string_view id, std::string_view field) {
    return tensors_.leases().FindTensor(tenant, id, field);
  };

  if (request.has_model()) return models_.Execute(std::move(call), find);
  if (request.has_bound_plan_id()) {
    auto bound = tensors_.leases().FindBoundPlan(tenant, request.bound_plan_id());
    if (!bound.ok()) return call->Fail(bound.status());
    if ((*bound)->SharesWeightsWith(request)) *bound = (*bound)->as_declared();
    call->plan = plans_.Reuse(*std::move(bound));
    return executor_.Execute(std::move(call), find);
  }
  absl::StatusOr<std::optional<Compiled>> plan =
      plans_.Find(tenant, request, pins, call->is_on_compile_thread);
  if (!plan.ok()) return call->Fail(plan.status());
  if (plan->has_value()) {
    call->plan = **std::move(plan);
    return executor_.Execute(std::move(call), find);
  }
  const Seconds estimate = plans_.CompileTimeFor(tenant, request);
  call->is_on_compile_thread = true;
  compile_threads_.Post(tenant, estimate, [this, pins, call = std::move(call)]() mutable {
    Dispatch(std::move(call), pins);
  });
}

void Engine::Generate(const Caller& caller, v1::GenerateRequest request, Emit emit,
                      StatusDone done) {
  const bool is_leased = request.has_bound_plan_id();
  std::shared_ptr<Admission::Ticket> ticket =
      admission_.Admit(caller.tenant, {.bytes = SizeOf(request), .for_lease = is_leased}, done);
  if (!ticket) return;
  const absl::StatusOr<std::shared_ptr<Generator>> generator =
      is_leased ? tensors_.leases().FindGenerator(caller.tenant, request.bound_plan_id())
                : models_.FindGenerator(request.model());
  if (!generator.ok()) return done(generator.status());
  (*generator)
      ->Generate(caller, std::move(request), std::move(ticket), std::move(emit), std::move(done));
}

void Engine::Allocate(const Caller& caller, v1::AllocateRequest request,
                      Done<v1::AllocateResponse> done) {
  if (!admission_.Admit(caller.tenant, {.for_lease = true}, done)) return;
  tensors_.Allocate(caller, request, std::move(done));
}

absl::StatusOr<v1::OpenLeaseResponse> Engine::OpenLease(const Caller& caller,
                                                        const v1::OpenLeaseRequest& request) {
  ABSL_RETURN_IF_ERROR(admission_.status());
  ABSL_ASSIGN_OR_RETURN(auto response, tensors_.leases().Open(caller.tenant, request.ttl_ms()));
  response.set_route(options_.route);
  return response;
}

void Engine::RunHousekeeping() {
  Scheduler& scheduler = executor_.scheduler();
  if (options_.watchdog > Seconds::zero()) {
    scheduler.CheckProgress(options_.clock(), options_.watchdog);
  }
  if (const absl::Status lost = health(); !lost.ok()) {
    admission_.Close(lost);
    tensors_.FailWaiting(lost);
    return scheduler.AbandonJobs();
  }
  admission_.set_latency(scheduler.latency());
  scheduler.DropCancelled();
  models_.DropCancelled();
  tensors_.DropExpired();
}

void Engine::Drain() { admission_.Drain(ShuttingDown()); }

void Engine::Close() { admission_.Close(ShuttingDown()); }

}  // namespace kernelwire
