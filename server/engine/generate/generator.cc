#include "server/engine/generate/generator.h"

#include <algorithm>
#include <atomic>
#include <string_view>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "graph/validate/fault.h"
#include "server/engine/generate/cache_layout.h"

namespace kernelwire {
namespace {

using State = TokenSequence::State;

// Up to so many rows, a step takes about as long as reading the weights does.
int64_t SpeculationRows(const Generator::Context& context) {
  if (!context.speculates) return 0;
  return context.executor.device().kind == DeviceKind::kCpu ? 8 : 16;
}

}  // namespace

Generator::Generator(const Context& context, std::string tenant, Contract contract,
                     std::shared_ptr<const BoundPlan> weights, Tensors cache)
    : context_(context),
      tenant_(std::move(tenant)),
      contract_(std::move(contract)),
      weights_(std::move(weights)),
      cache_(std::move(cache)),
      spare_page_(static_cast<PageId>(cache_[kFirstPool]->dims[0] - 1)),
      scheduler_({.pages = spare_page_,
                  .page_size = contract_.page_size,
                  .max_batch = contract_.max_batch,
                  .max_tokens = contract_.max_tokens,
                  .speculation_rows = SpeculationRows(context)}) {
  info_.set_vocabulary(contract_.vocabulary);
  info_.set_cache_tokens(spare_page_ * contract_.page_size);
  info_.set_max_length(std::min(contract_.max_length, info_.cache_tokens()));
  info_.mutable_stop_tokens()->Assign(contract_.stop_tokens.begin(), contract_.stop_tokens.end());
  UpdateMetrics();
}

Generator::~Generator() {
  GenerationMetrics::Counts remaining = reported_;
  remaining.cache_tokens = 0;
  context_.metrics.Replace(reported_, remaining);
}

void Generator::WarmUp(absl::AnyInvocable<void()> done) {
  const DeviceKind device = context_.executor.device().kind;
  std::vector<std::unique_ptr<Call>> calls;
  // A CPU has no kernels to load, and the larger steps would be slow.
  for (const ModelStep& step : device == DeviceKind::kCpu ? std::vector<ModelStep>()
                                                          : WarmUpSteps(contract_, spare_page_)) {
    const StepSizes sizes = StepSizes::Of(step, contract_, device);
    calls.push_back(NewForwardCall(step, sizes));
    SamplerCall sample = SamplerCallFor(step, sizes.rows, contract_.vocabulary);
    if (absl::StatusOr<Compiled> sampler = Sampler(sample.features); sampler.ok()) {
      calls.push_back(NewCall(*std::move(sampler), std::move(sample.request)));
    }
  }
  if (calls.empty()) return done();

  struct Countdown {
    std::atomic<size_t> calls;
    absl::AnyInvocable<void()> done;
  };
  const auto countdown = std::make_shared<Countdown>(calls.size(), std::move(done));
  for (std::unique_ptr<Call>& call : calls) {
    call->done = [countdown](const absl::StatusOr<v1::ExecuteResponse>& /*reply*/) {
      if (--countdown->calls == 0) std::exchange(countdown->done, nullptr)();
    };
    Submit(std::move(call));
  }
}

void Generator::Generate(const Caller& caller, v1::GenerateRequest message,
                         std::shared_ptr<Admission::Ticket> ticket, Emit emit, StatusDone done) {
  absl::StatusOr<std::shared_ptr<GenerateCall>> request =
      GenerateCall::Create(caller, std::move(message), info_);
  if (!request.ok()) return done(request.status());
  (*request)->weights_version = weights_->fixed().version();
  (*request)->emit = std::move(emit);
  (*request)->done = std::move(done);
  (*request)->ticket = std::move(ticket);
  Post([this, request = *std::move(request)] { Admit(request); });
}

void Generator::Post(TaskQueue::Task event) {
  if (mailbox_.Put(std::move(event))) ReadMailbox();
}

// Each round queues for a worker anew. A model whose steps take the host longer than the device
// always has events, and would keep its worker from the other models and from large copies.
void Generator::ReadMailbox() {
  context_.workers.Post([this, self = shared_from_this()] {
    for (TaskQueue::Task& event : mailbox_.Take()) event();
    Advance();
    if (!mailbox_.TryToLeave()) ReadMailbox();
  });
}

void Generator::Advance() {
  while (!is_launching_ && !flights_.empty() && flights_.front().unanswered_calls == 0) {
    Flight landed = std::move(flights_.front());
    flights_.pop_front();
    Land(std::move(landed));
  }
  if (!is_launching_) {
    if (ModelStep step = scheduler_.Plan(); !step.rows.empty()) Launch(std::move(step));
  }
  // Only now, so that the device works meanwhile. A caller who hears the end finds it counted.
  UpdateMetrics();
  for (News& news : std::exchange(news_, {})) Deliver(std::move(news));
}

void Generator::Admit(const std::shared_ptr<GenerateCall>& request) {
  scheduler_.Add(request);
  auto cancel = [generator = weak_from_this(), weak = std::weak_ptr(request)] {
    const std::shared_ptr<Generator> self = generator.lock();
    if (self == nullptr) return;
    self->Post([&self = *self, weak] {
      if (const std::shared_ptr<GenerateCall> request = weak.lock()) {
        self.Fail(request, request->caller.GivenUp());
        self.StopAbandonedSteps();
      }
    });
  };
  request->on_cancel.emplace(request->caller.cancelled, std::move(cancel));
}

void Generator::Fail(const std::shared_ptr<TokenSequence>& sequence, const absl::Status& status) {
  if (sequence->has_ended()) return;
  news_.push_back({.request = std::static_pointer_cast<GenerateCall>(sequence), .end = status});
  scheduler_.Remove(*sequence);
}

void Generator::StopAbandonedSteps() {
  const auto has_ended = [](const Row& row) { return row.sequence->has_ended(); };
  for (Flight& flight : flights_) {
    if (std::ranges::all_of(flight.step.rows, has_ended)) flight.stop.request_stop();
  }
}

void Generator::Launch(ModelStep step) {
  const StepSizes sizes = StepSizes::Of(step, contract_, context_.executor.device().kind);
  std::unique_ptr<Call> forward = NewForwardCall(step, sizes);
  SamplerCall sample = SamplerCallFor(step, sizes.rows, contract_.vocabulary);
  Flight& flight = flights_.emplace_back(Flight{std::move(step), std::move(sample.shown_rows)});
  ++steps_;

  absl::StatusOr<Compiled> sampler = Sampler(sample.features);
  if (!sampler.ok()) {
    flight.status = sampler.status();
    flight.unanswered_calls = 0;
    return Post([] {});
  }
  // Calls run in the order in which they get their place, which may take planning.
  is_launching_ = true;
  Execute(
      std::move(forward), flight,
      [this, &flight, draw = NewCall(*std::move(sampler), std::move(sample.request))]() mutable {
        Execute(std::move(draw), flight, [this] { is_launching_ = false; });
      });
}

void Generator::Execute(std::unique_ptr<Call> call, Flight& flight, TaskQueue::Task then) {
  call->caller.cancelled = flight.stop.get_token();
  call->ordered = [self = shared_from_this(), then = std::move(then)](int64_t) mutable {
    self->Post(std::move(then));
  };
  call->done = [self = shared_from_this(), &flight](absl::StatusOr<v1::ExecuteResponse> reply) {
    self->Post([&flight, reply = std::move(reply)]() mutable {
      --flight.unanswered_calls;
      flight.status.Update(reply.status());
      if (reply.ok() && !reply->outputs().empty()) flight.reply = *std::move(reply);
    });
  };
  Submit(std::move(call));
}

void Generator::Submit(std::unique_ptr<Call> call) {
  const auto find = [this](std::string_view id, std::string_view /*field*/) {
    size_t index = 0;
    CHECK(absl::SimpleAtoi(id, &index));
    return cache_[index];
  };
  context_.executor.Execute(std::move(call), find);
}

std::unique_ptr<Call> Generator::NewCall(Compiled plan, v1::ExecuteRequest request) const {
  auto call = std::make_unique<Call>();
  call->caller.tenant = tenant_;
  call->request = std::move(request);
  call->plan = std::move(plan);
  call->is_pipelined = true;
  return call;
}

std::unique_ptr<Call> Generator::NewForwardCall(const ModelStep& step,
                                                const StepSizes& sizes) const {
  std::unique_ptr<Call> call = NewCall(context_.plans.Reuse(weights_),
                                       ForwardCall(contract_, step, sizes.rows, spare_page_));
  call->least_planned_sizes = sizes.least_planned;
  return call;
}

absl::StatusOr<Compiled> Generator::Sampler(const SamplerFeatures& features) {
  if (const auto found = samplers_.find(features); found != samplers_.end()) return found->second;
  const v1::Graph graph =
      SamplerGraph(contract_.max_batch, contract_.vocabulary, contract_.logits_type, features);
  ABSL_ASSIGN_OR_RETURN(Compiled compiled, context_.plans.Compile(tenant_, graph));
  return samplers_[features] = std::move(compiled);
}

void Generator::Land(Flight flight) {
  const ModelStep& step = flight.step;
  if (flight.is_void) return scheduler_.Undo(step);
  if (Retry(flight)) return;
  if (!flight.status.ok()) {
    for (const Row& row : step.rows) Fail(row.sequence, flight.status);
  }
  const Draws draws(flight.reply, std::move(flight.shown_rows));
  for (const int32_t index : scheduler_.Complete(step, draws.tokens())) {
    const Row& row = step.rows[index];
    if (!row.proposed) news_.push_back({std::static_pointer_cast<GenerateCall>(row.sequence)});
    News& news = news_.back();
    if (draws.tokens()[index] == kNoToken) {
      news.end = Refuse(Reason::kLogitsNotFinite, "",
                        absl::StrCat("the logits for position ", row.end(),
                                     " hold NaN or infinity, or leave no token to draw"));
      continue;
    }
    draws.Report(index, row, news.message);
    v1::GenerateResponse::Usage& usage = *news.message.mutable_usage();
    usage.set_prompt_tokens(news.request->prompt_tokens);
    usage.set_cached_tokens(*news.request->cached_tokens);
    usage.set_new_tokens(row.end() + 1 - news.request->prompt_tokens);
    if (const State state = news.request->state;
        state == State::kStopped || state == State::kAtLength) {
      news.message.set_finish_reason(state == State::kStopped ? v1::FINISH_REASON_STOP
                                                              : v1::FINISH_REASON_LENGTH);
      news.end = absl::OkStatus();
    }
  }
  StopAbandonedSteps();
}

bool Generator::Retry(const Flight& flight) {
  const std::vector<Fault> faults = FaultsOf(flight.status);
  const std::vector<Row>& rows = flight.step.rows;
  if (faults.empty() || faults.front().reason != Reason::kIndexOutOfRange ||
      rows.front().sequence == rows.back().sequence) {
    return false;
  }
  scheduler_.Undo(flight.step);
  scheduler_.Suspect(flight.step);
  for (Flight& later : flights_) later.is_void = true;
  return true;
}

void Generator::Deliver(News news) {
  GenerateCall& request = *news.request;
  if (const int64_t tokens = news.message.tokens_size(); tokens > 0) {
    const Caller::Clock::time_point now = Caller::Clock::now();
    const bool is_first = news.message.usage().new_tokens() == tokens;
    Histogram& waits = is_first ? context_.metrics.first_token : context_.metrics.between_tokens;
    waits.Record(now - std::exchange(request.last_token, now));
    request.emit(std::move(news.message));
  }
  if (!news.end) return;
  request.emit = nullptr;
  std::exchange(request.done, nullptr)(*std::move(news.end));
}

void Generator::UpdateMetrics() {
  const GenerationMetrics::Counts counts = {scheduler_.stats(), info_.cache_tokens(), steps_};
  context_.metrics.Replace(std::exchange(reported_, counts), counts);
}

}  // namespace kernelwire
