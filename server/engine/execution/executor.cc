#include "server/engine/execution/executor.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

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

void Call::Fail(const absl::Status& status) {
  plan = {};
  execution = nullptr;
  done(status);
  ordered(0);
}

Executor::Executor(const Device& device, std::unique_ptr<StreamPool> pool, const Limits& limits,
                   TaskQueue& copy_threads, FairThreads& compile_threads)
    : device_(device.info()),
      needs_polling_(device.needs_polling()),
      limits_(limits),
      pool_(std::move(pool)),
      compile_threads_(compile_threads),
      scheduler_(*pool_, copy_threads, device_.kind, limits) {}

void Executor::Execute(std::unique_ptr<Call> call, Bindings::FindResident find) {
  if (absl::Status bound = Bind(*call, find); !bound.ok()) return call->Fail(bound);
  Prepare(std::move(call),
          [this](std::unique_ptr<Call> ready) { Submit(*ready, std::move(ready->done)); });
}

void Executor::Execute(std::unique_ptr<Call> call) {
  Execute(std::move(call), [](std::string_view /*id*/, std::string_view field) {
    return Refuse(Reason::kResidentTensorNotFound, std::string(field), "this call has no lease");
  });
}

absl::Status Executor::Bind(Call& call, Bindings::FindResident find) {
  call.response = std::make_unique<v1::ExecuteResponse>();
  if (call.request.has_graph()) call.response->set_graph_id(call.plan.named.graph->id());
  call.response->set_cache_hit(call.plan.cache_hit);
  call.execution = std::make_unique<Execution>(
      std::move(call.plan.named), std::move(call.plan.bound), std::move(call.request),
      Execution::Context{.response = *call.response,
                         .times = call_times_,
                         .admitted = call.admitted,
                         .separate_buffers = pool_->memory().is_exact(),
                         .is_pipelined = call.is_pipelined});
  ABSL_RETURN_IF_ERROR(call.execution->Bind(find, limits_.max_message_bytes));
  call.cost = call.execution->named().plan->cost(call.execution->sizes());
  ABSL_RETURN_IF_ERROR(CheckCost(call.cost, limits_));
  return call.ticket ? call.ticket->AddBytes(call.execution->reply_bytes()) : absl::OkStatus();
}

void Executor::Prepare(std::unique_ptr<Call> call, Enqueue enqueue) {
  Execution& execution = *call->execution;
  const auto& [graph, plan] = execution.named();
  absl::InlinedVector<int64_t, 8> sizes(execution.sizes().begin(), execution.sizes().end());
  for (size_t i = 0; i < call->least_planned_sizes.size(); ++i) {
    if (sizes[i] > 0) sizes[i] = std::max(sizes[i], call->least_planned_sizes[i]);
  }
  std::shared_ptr<const Variant> variant = plan->FindVariant(sizes);
  if (variant == nullptr && !call->is_on_compile_thread && !IsTiny(*graph)) {
    const std::string& tenant = call->caller.tenant;
    call->is_on_compile_thread = true;
    auto resume = [this, call = std::move(call), enqueue = std::move(enqueue)]() mutable {
      const absl::Status given_up = call->caller.GivenUp();
      given_up.ok() ? Prepare(std::move(call), std::move(enqueue)) : call->Fail(given_up);
    };
    return compile_threads_.Post(tenant, CompileTime(*graph), std::move(resume));
  }
  if (variant == nullptr) {
    auto planned = plan->GetOrPlanVariant(*graph, sizes);
    if (!planned.ok()) return call->Fail(planned.status());
    variant = *std::move(planned);
  }
  execution.set_variant(std::move(variant));

  const auto ticket = call->ticket;  // Keeps the engine from being idle until the end.
  Call::Ordered ordered = std::move(call->ordered);
  const int64_t reply_bytes = execution.reply_bytes();
  enqueue(std::move(call));
  ordered(reply_bytes);
}

void Executor::Submit(Call& call, Done<v1::ExecuteResponse> done) {
  auto answer = [response = std::move(call.response),
                 done = std::move(done)](absl::Status status) mutable {
    status.ok() ? done(std::move(*response)) : done(std::move(status));
  };
  scheduler_.Submit(call.caller, std::move(call.execution), call.cost, std::move(answer));
}

}  // namespace kernelwire
