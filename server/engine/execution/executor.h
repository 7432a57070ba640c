#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "server/engine/admission/admission.h"
#include "server/engine/execution/execution.h"
#include "server/engine/plans/plan_store.h"
#include "server/engine/scheduling/fair_threads.h"
#include "server/engine/scheduling/scheduler.h"

namespace kernelwire {

// An ExecuteRequest on its way to the device.
struct Call {
  // Runs once the call is ordered among the users of resident tensors, or has failed. It is told
  // the size of the reply's payload.
  using Ordered = absl::AnyInvocable<void(int64_t reply_bytes)>;

  // Ends a call that is not queued yet. Its tensors are let go before the caller hears of it.
  void Fail(const absl::Status& status);

  Caller caller;
  v1::ExecuteRequest request;  // Until the execution takes it.
  Done<v1::ExecuteResponse> done;
  Caller::Clock::time_point admitted = Caller::Clock::now();
  std::shared_ptr<Admission::Ticket> ticket;  // Null for work that the server starts itself.
  Ordered ordered = [](int64_t /*reply_bytes*/) {};
  bool is_on_compile_thread = false;
  Compiled plan;              // Until the execution takes it.
  bool is_pipelined = false;  // See Job::Demands.
  // Optional, by named dimension. The call takes the plan's variant for sizes of at least these,
  // though 0 stays 0.
  std::vector<int64_t> least_planned_sizes;

  // Set by Executor::Bind.
  std::unique_ptr<v1::ExecuteResponse> response;
  std::unique_ptr<Execution> execution;
  Cost cost;
};

// Runs calls on the device. It owns the streams, the device's memory and the scheduler, and knows
// nothing of where a call's plan came from. Thread-safe, and never blocks.
class Executor {
 public:
  using Enqueue = absl::AnyInvocable<void(std::unique_ptr<Call>)>;

  Executor(const Device& device, std::unique_ptr<StreamPool> pool, const Limits& limits,
           TaskQueue& copy_threads, FairThreads& compile_threads);

  // Runs a call that has its plan, and answers it. `find` looks up the resident tensors that the
  // request binds, before this returns. The second form is for a request that binds none.
  void Execute(std::unique_ptr<Call> call, Bindings::FindResident find);
  void Execute(std::unique_ptr<Call> call);

  // The three stages of Execute, for a caller that may hold a call back to batch it.
  //
  // Checks the bindings, which settle the sizes, and the cost. Charges the reply to the ticket.
  absl::Status Bind(Call& call, Bindings::FindResident find);
  // Finds the plan's variant for those sizes, or plans it on a compile thread. Then gives the call
  // to `enqueue`, after which it counts as ordered, or else fails it.
  void Prepare(std::unique_ptr<Call> call, Enqueue enqueue);
  // Hands the call's execution to the scheduler.
  void Submit(Call& call, Done<v1::ExecuteResponse> done);

  // Completes the calls whose work the device has finished.
  void Poll() { pool_->Poll(); }
  // If not, calls complete without Poll.
  bool needs_polling() const { return needs_polling_; }
  // OK until the device is lost.
  absl::Status health() const { return scheduler_.health(); }

  const DeviceInfo& device() const { return device_; }
  StreamPool& pool() { return *pool_; }
  // Also takes jobs that run no plan, such as transfers.
  Scheduler& scheduler() { return scheduler_; }
  CallTimes& call_times() { return call_times_; }

 private:
  const DeviceInfo device_;
  const bool needs_polling_;
  const Limits limits_;
  const std::unique_ptr<StreamPool> pool_;
  FairThreads& compile_threads_;
  CallTimes call_times_;
  Scheduler scheduler_;
};

}  // namespace kernelwire
