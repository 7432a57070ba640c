#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "kernelwire/v1/service.pb.h"
#include "server/device/device.h"
#include "server/device/stream_pool.h"
#include "server/device/task_queue.h"
#include "server/engine/admission/admission.h"
#include "server/engine/admission/limits.h"
#include "server/engine/admission/quota.h"
#include "server/engine/caller.h"
#include "server/engine/execution/call_times.h"
#include "server/engine/models/model.h"
#include "server/engine/models/weights.h"
#include "server/engine/plans/compiler.h"
#include "server/engine/plans/pinned_plans.h"
#include "server/engine/scheduling/fair_threads.h"
#include "server/engine/scheduling/scheduler.h"
#include "server/engine/tensors/lease_table.h"
#include "server/engine/tensors/tensor_allocator.h"

namespace kernelwire {

// Everything that the service does, without the transport. Thread-safe, and only LoadModel
// blocks.
//
// It has no thread that watches the device: whoever starts a call goes on to Poll until it is idle.
class Engine {
 public:
  struct Options {
    Limits limits;
    StreamPool::Options pool;
    PlanOptions plan;
    int compile_threads = 4;
    int copy_threads = 4;
    bool batching = true;
    int64_t max_batch_launches = 2;  // Of one model for one tenant. See Batcher.
    Seconds watchdog{0};             // See Scheduler::CheckProgress. 0 turns it off.
    std::string version;
    std::string route;
    LeaseTable::Clock clock = std::chrono::steady_clock::now;
  };
  using Tensor = std::shared_ptr<const ResidentTensor>;
  using Models = std::map<std::string, std::unique_ptr<Model>, std::less<>>;

  // The device must outlive the engine, which must be idle when it is destroyed.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(Device& device, Options options);

  // Compiles, uploads and warms a saved model. Only for before the engine is used in any other way.
  absl::Status LoadModel(const std::string& name, const v1::SavedModel& saved,
                         const WeightEntries& entries);
  absl::StatusOr<Model*> FindModel(std::string_view name) const;
  const Models& models() const { return models_; }
  const std::string& version() const { return options_.version; }

  void Compile(const Caller& caller, v1::CompileRequest request, Done<v1::CompileResponse> done);
  void Bind(const Caller& caller, v1::BindRequest request, Done<v1::BindResponse> done);
  void Execute(const Caller& caller, v1::ExecuteRequest request, Done<v1::ExecuteResponse> done);
  void Allocate(const Caller& caller, v1::AllocateRequest request, Done<v1::AllocateResponse> done);

  absl::StatusOr<v1::ReleaseResponse> Release(const Caller& caller,
                                              const v1::ReleaseRequest& request);
  absl::StatusOr<v1::OpenLeaseResponse> OpenLease(const Caller& caller,
                                                  const v1::OpenLeaseRequest& request);
  absl::StatusOr<v1::RenewLeaseResponse> RenewLease(const Caller& caller,
                                                    const v1::RenewLeaseRequest& request);
  absl::StatusOr<v1::CloseLeaseResponse> CloseLease(const Caller& caller,
                                                    const v1::CloseLeaseRequest& request);
  absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo(const Caller& caller,
                                                          const v1::GetServerInfoRequest& request);

  // What CallStream, Upload and Download are made of.

  // `ordered` runs once the call has its place among the users of resident tensors, or has failed.
  // It is told the size of the reply's payload. Until then `pins`, which may be null, is in use.
  void ExecuteInOrder(const Caller& caller, v1::ExecuteRequest request, PinnedPlans* pins,
                      absl::AnyInvocable<void(int64_t)> ordered, Done<v1::ExecuteResponse> done);
  // A tensor that may hold anything and that no lease owns yet. Faults name `field_prefix` first.
  void CreateTensor(const Caller& caller, const v1::AllocateRequest& request,
                    std::string_view field_prefix, Done<Tensor> done);
  // Admits a part of a transfer, whose message has `bytes`, and runs it. A refusal would waste
  // all the parts before, so overload stops only the first, and later ones of an unusual size.
  void Submit(const Caller& caller, std::unique_ptr<Job> job, int64_t bytes, bool is_first,
              StatusDone done);
  LeaseTable& leases() { return leases_; }

  // For the transport: it asks before it reads a call or opens a stream, and declares what it
  // holds.
  Admission& admission() { return admission_; }
  const Limits& limits() const { return options_.limits; }
  // Runs `task` on a compile thread in the caller's turn, or else with the reason why not. It
  // counts as `waiting` until then.
  void RunAside(const Caller& caller, const Admission::Request& waiting, Seconds estimate,
                StatusDone task);
  CallTimes& call_times() { return call_times_; }

  // Completes the calls whose work the device has finished.
  void Poll() { pool_->Poll(); }
  bool idle() const { return admission_.idle(); }
  // If not, calls complete without Poll.
  bool needs_polling() const { return needs_polling_; }

  // What no call sets off: ends expired leases and unwanted calls, and answers every call once the
  // device is lost or hangs. To be called about ten times a second.
  void RunHousekeeping();
  // Refuses new work from now on, except on what open leases own.
  void Drain();
  // Refuses all new work from now on. What was admitted still finishes.
  void Close();
  // OK until the device is lost.
  absl::Status health() const { return scheduler_.health(); }

 private:
  struct Call;
  using Ticket = std::shared_ptr<Admission::Ticket>;

  Engine(const Device& device, Options options, std::unique_ptr<StreamPool> pool);

  // Either makes `done` hold the ticket, or runs it with the refusal and returns null.
  template <typename Result>
  Ticket Admit(const Caller& caller, const Admission::Request& request,
               absl::AnyInvocable<void(Result)>& done);
  // Runs `work` on a compile thread, unless the caller has given up by then.
  template <typename Result, typename Work>
  void OnCompileThread(const Caller& caller, Seconds estimate, Done<Result> done, Work work);

  absl::StatusOr<v1::BindResponse> BindNow(const Caller& caller, const v1::BindRequest& request);

  absl::StatusOr<Tensor> UploadWeight(ResidentTensor described, ReadChunk read);
  absl::Status WarmUp(Model& model);
  absl::StatusOr<v1::CompileResponse> DescribeModel(const v1::CompileRequest& request) const;
  // For a batch or a warm-up: a call that the engine made itself, which needs no admission.
  void ExecuteOwn(Model& model, const Caller& caller, Caller::Clock::time_point admitted,
                  v1::ExecuteRequest request, Done<v1::ExecuteResponse> done);

  // Without `may_compile`, these return false rather than do anything slow, and can be resumed.
  void Advance(std::unique_ptr<Call> call, bool may_compile);
  absl::StatusOr<bool> Prepare(Call& call, bool may_compile);
  absl::StatusOr<bool> FindPlan(Call& call, bool may_compile);
  // These take a prepared call.
  void ScheduleOrBatch(std::unique_ptr<Call> call);
  void Schedule(Call& call, Done<v1::ExecuteResponse> done);

  const DeviceInfo device_;
  const bool needs_polling_;
  const Options options_;
  const std::unique_ptr<StreamPool> pool_;
  CallTimes call_times_;
  TensorAllocator tensors_;
  Quota pinned_plan_bytes_;
  Admission admission_;
  Compiler compiler_;
  LeaseTable leases_;
  Models models_;
  Scheduler scheduler_;
  TaskQueue copy_threads_;
  FairThreads compile_threads_;
};

v1::ResidentTensor Describe(const ResidentTensor& tensor);

template <typename Result>
Engine::Ticket Engine::Admit(const Caller& caller, const Admission::Request& request,
                             absl::AnyInvocable<void(Result)>& done) {
  absl::StatusOr<Ticket> ticket = admission_.Admit(caller.tenant, request);
  if (!ticket.ok()) {
    done(ticket.status());
    return nullptr;
  }
  done = [ticket = *ticket, done = std::move(done)](Result result) mutable {
    ticket->Refund();
    done(std::move(result));
  };
  return *std::move(ticket);
}

}  // namespace kernelwire
