#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "server/engine/execution/executor.h"
#include "server/engine/generate/contract.h"
#include "server/engine/generate/generate_call.h"
#include "server/engine/generate/generation_metrics.h"
#include "server/engine/generate/mailbox.h"
#include "server/engine/generate/step_calls.h"
#include "server/engine/generate/step_scheduler.h"
#include "server/engine/generate/step_sizes.h"
#include "server/engine/plans/plan_store.h"

namespace kernelwire {

// Runs one language model: a loop that asks the StepScheduler for steps, gives them to the
// executor, and streams out their tokens. While step n runs, step n + 1 is built and launched
// behind it, and the tokens of step n - 1 go out.
//
// Thread-safe, and never blocks. Events are posted to a mailbox, and one worker at a time handles
// them, so the rest needs no lock. It keeps itself alive while it has requests.
class Generator : public std::enable_shared_from_this<Generator> {
 public:
  // What all generators share, and which outlives them.
  struct Context {
    PlanStore& plans;
    Executor& executor;
    TaskQueue& workers;
    GenerationMetrics& metrics;
    bool speculates;
  };
  using Tensors = std::vector<std::shared_ptr<const ResidentTensor>>;

  // `cache` is what LayOutCache described. Steps queue for the device as the work of `tenant`.
  Generator(const Context& context, std::string tenant, Contract contract,
            std::shared_ptr<const BoundPlan> weights, Tensors cache);
  ~Generator();

  const v1::GenerationInfo& info() const { return info_; }

  // Runs a step of each size, so that no request waits for planning or for kernels to load. Call it
  // before the first request. A step that fails here is left to fail the requests that need it.
  void WarmUp(absl::AnyInvocable<void()> done);

  void Generate(const Caller& caller, v1::GenerateRequest message,
                std::shared_ptr<Admission::Ticket> ticket, Emit emit, StatusDone done);

 private:
  // A step that the executor has.
  struct Flight {
    ModelStep step;
    std::vector<int32_t> shown_rows;
    std::stop_source stop;
    int unanswered_calls = 2;
    bool is_void = false;  // It builds on a step that has been taken back.
    absl::Status status;
    v1::ExecuteResponse reply;  // The sampler's.
  };
  // What a request is to be told.
  struct News {
    std::shared_ptr<GenerateCall> request;
    v1::GenerateResponse message;
    std::optional<absl::Status> end;
  };

  void Post(TaskQueue::Task event);
  void ReadMailbox();
  // Does all that the events so far allow.
  void Advance();

  void Admit(const std::shared_ptr<GenerateCall>& request);
  void Fail(const std::shared_ptr<TokenSequence>& sequence, const absl::Status& status);
  void StopAbandonedSteps();

  void Launch(ModelStep step);
  // Posts that the call is ordered and, later, its answer. `then` runs once it is ordered.
  void Execute(std::unique_ptr<Call> call, Flight& flight, TaskQueue::Task then);
  void Submit(std::unique_ptr<Call> call);
  std::unique_ptr<Call> NewCall(Compiled plan, v1::ExecuteRequest request) const;
  std::unique_ptr<Call> NewForwardCall(const ModelStep& step, const StepSizes& sizes) const;
  absl::StatusOr<Compiled> Sampler(const SamplerFeatures& features);

  void Land(Flight flight);
  // Whether it has taken the step back, to find out whose data is at fault.
  bool Retry(const Flight& flight);
  void Deliver(News news);
  void UpdateMetrics();

  const Context context_;
  const std::string tenant_;
  const Contract contract_;
  const std::shared_ptr<const BoundPlan> weights_;
  const Tensors cache_;
  const PageId spare_page_;  // The last.
  v1::GenerationInfo info_;
  Mailbox mailbox_;

  StepScheduler scheduler_;
  std::map<SamplerFeatures, Compiled> samplers_;
  std::deque<Flight> flights_;
  bool is_launching_ = false;  // Until both calls of the last flight have their place in line.
  std::vector<News> news_;
  int64_t steps_ = 0;
  GenerationMetrics::Counts reported_;
};

}  // namespace kernelwire
