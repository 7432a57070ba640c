#include "client/cpp/stream.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "client/cpp/internal/call_order.h"
#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/fork.h"
#include "client/cpp/internal/retry.h"
#include "graph/validate/fault.h"
#include "grpcpp/completion_queue.h"

namespace kernelwire::client {
namespace {

// After this long, being woken is a small part of the wait.
constexpr absl::Duration kLongestSpin = absl::Milliseconds(50);

}  // namespace

// One ExecuteStream call on a completion queue of its own. A read is in flight during every wait,
// so a server that waits for us to read never blocks our writes for good.
//
// The server may forget a graph at any time, so a call that names one by its id may have to be
// repeated. No call that must follow it leaves before its answer, so that the repeat cannot be
// seen.
class Stream::Rpc final : public InFlight, public std::enable_shared_from_this<Rpc> {
 public:
  explicit Rpc(std::shared_ptr<Connection> connection)
      : connection_(std::move(connection)),
        options_(connection_->transport().options()),
        context_(connection_->transport().NewStreamContext()),
        rpc_(connection_->transport().stub().AsyncExecuteStream(context_.get(), &queue_,
                                                                Begin(writing_))) {}

  ~Rpc() override {
    // A cancelled call might still run, and write after the calls that come later.
    AwaitAnswers([](const Call& call) { return call.accesses.has_writes(); });
    is_last_held_ = false;
    Cancel();
    PollUntil([this] { return has_ended() && !writing_; });
    queue_.Shutdown();
  }

  absl::Status Send(v1::ExecuteRequest request, std::optional<Plan> plan, Accesses accesses,
                    const SendOptions& options) {
    ABSL_RETURN_IF_ERROR(AwaitEarlierWork(accesses, options_.call_timeout, this));
    const absl::MutexLock lock(mutex_);
    if (!accesses.empty() && sender_ != std::this_thread::get_id()) {
      sender_ = std::this_thread::get_id();
      TrackStream(shared_from_this());
    }
    AwaitRepeatableCalls(accesses, options);
    PollUntil([this] { return !writing_ && !finishing_ && !is_last_held_; });
    if (has_ended()) return EndStatus();

    if (plan && request.has_graph_id() &&
        (always_sends_graphs_ || !known_graph_ids_.contains(request.graph_id()))) {
      *request.mutable_graph() = plan->source_->request.graph();
    }
    // To the server, a call that was repeated outside the stream has failed.
    const bool is_dependency_met = unanswered_.empty() && previous_was_mended_;
    Call& call = unanswered_.emplace_back(
        std::move(plan), std::move(accesses),
        Retry(Idempotence::kNone, options_.retry_timeout, absl::Now() + options_.call_timeout));
    *call.request.mutable_call() = std::move(request);
    call.request.set_depends_on_previous(options.depends_on_previous && !is_dependency_met);
    if (call.is_repeatable()) ++repeatable_calls_;
    is_last_held_ = true;
    PollUntil([this] { return !is_last_held_; });
    return absl::OkStatus();
  }

  // The stream's own timeout bounds the wait.
  absl::Status AwaitBefore(const Accesses& next, absl::Time /*deadline*/) override {
    const absl::MutexLock lock(mutex_);
    AwaitAnswers([&](const Call& call) { return call.accesses.ConflictsWith(next); });
    return absl::OkStatus();
  }

  absl::StatusOr<Result> Receive() {
    ABSL_RETURN_IF_ERROR(CheckNotForked());
    const absl::MutexLock lock(mutex_);
    if (unanswered_.empty() && outcomes_.empty()) {
      return absl::FailedPreconditionError("the stream has no call to receive");
    }
    PollUntil([this] { return !outcomes_.empty() || has_ended(); });
    if (outcomes_.empty()) {
      unanswered_.pop_front();
      return MarkRunBegan(EndStatus());
    }
    absl::StatusOr<Result> outcome = std::move(outcomes_.front());
    outcomes_.pop_front();
    return outcome;
  }

  int64_t pending() const {
    if (!CheckNotForked().ok()) return 0;
    const absl::MutexLock lock(mutex_);
    return std::ssize(unanswered_) + std::ssize(outcomes_);
  }

 private:
  struct Call {
    bool is_repeatable() const { return plan && request.call().has_graph_id(); }

    std::optional<Plan> plan;  // Keeps a bound plan alive.
    Accesses accesses;
    Retry retry;
    v1::ExecuteStreamRequest request;
  };

  // An operation's tag is the flag that is set while it is in flight.
  static void* Begin(bool& in_flight) {
    in_flight = true;
    return &in_flight;
  }

  bool has_ended() const { return !has_more_replies_ && !finishing_; }

  absl::Status EndStatus() const {
    if (timed_out_) return absl::DeadlineExceededError("the stream timed out");
    if (status_.ok()) return absl::UnavailableError("the server ended the stream");
    return FromErrorProto(ErrorOf(status_, *context_));
  }

  void Cancel() {
    is_cancelled_ = true;
    context_->TryCancel();
    if (!unanswered_.empty()) connection_->transport().NoteCancellation();
  }

  // Waits for the answer to the last call that `matters`, and says whether there was one.
  bool AwaitAnswers(absl::FunctionRef<bool(const Call&)> matters) {
    const auto last = std::find_if(unanswered_.rbegin(), unanswered_.rend(), matters);
    if (last == unanswered_.rend()) return false;
    const int64_t later_calls = last - unanswered_.rbegin();
    while (std::ssize(unanswered_) > later_calls && !has_ended()) {
      const size_t before = unanswered_.size();  // Each answer has the whole timeout.
      PollUntil([&] { return unanswered_.size() < before || has_ended(); });
    }
    return true;
  }

  // Waits for those that the next call must follow. That stalls a pipeline, but only once.
  void AwaitRepeatableCalls(const Accesses& next, const SendOptions& options) {
    if (repeatable_calls_ == 0 || (next.empty() && !options.depends_on_previous)) return;
    always_sends_graphs_ |= AwaitAnswers([&](const Call& call) {
      const bool is_dependency = options.depends_on_previous && &call == &unanswered_.back();
      return call.is_repeatable() && (is_dependency || call.accesses.ConflictsWith(next));
    });
  }

  // `done` must become true when the RPC ends, because a timeout cancels it.
  void PollUntil(absl::FunctionRef<bool()> done) {
    const absl::Time start = absl::Now();
    const absl::Time spin_end = options_.low_latency ? start + kLongestSpin : absl::InfinitePast();
    while (!done()) {
      const absl::Time now = absl::Now();
      if (!timed_out_ && now >= start + options_.call_timeout) {
        timed_out_ = true;
        Cancel();
      }
      const bool may_write = is_last_held_ && !writing_;
      if (may_write && now >= pause_end_) {
        is_last_held_ = false;
        rpc_->Write(unanswered_.back().request, Begin(writing_));
      } else if (has_more_replies_ && !reading_) {
        // Only now, so that asking for a reply overlaps with the server's work on it.
        rpc_->Read(&reply_, Begin(reading_));
      } else {
        const absl::Time deadline =
            timed_out_ ? absl::InfiniteFuture() : start + options_.call_timeout;
        const absl::Time wake = may_write ? std::min(deadline, pause_end_) : deadline;
        AwaitEvent(now < spin_end ? absl::UnixEpoch() : wake);
      }
    }
  }

  // A failed write needs no handling: the read fails as well.
  void AwaitEvent(absl::Time wake) {
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, absl::ToChronoTime(wake)) != grpc::CompletionQueue::GOT_EVENT) {
      return;
    }
    *static_cast<bool*>(tag) = false;
    if (tag != &reading_) return;
    if (ok) return TakeReply();
    has_more_replies_ = false;
    is_last_held_ = false;
    rpc_->Finish(&status_, Begin(finishing_));
  }

  void TakeReply() {
    if (std::ssize(unanswered_) <= (is_last_held_ ? 1 : 0)) {
      return Cancel();  // A reply to nothing.
    }
    Call& call = unanswered_.front();
    if (reply_.has_error() && HoldForRetry(call, reply_.error())) return;
    const bool is_ok = outcomes_.emplace_back(OutcomeOf(call)).ok();
    previous_failed_ = !is_ok;
    previous_was_mended_ = is_ok && !reply_.has_result();
    if (call.is_repeatable()) --repeatable_calls_;
    unanswered_.pop_front();
  }

  absl::StatusOr<Result> OutcomeOf(const Call& call) {
    const v1::ExecuteRequest& request = call.request.call();
    if (reply_.has_result()) {
      if (call.plan && request.has_graph()) known_graph_ids_.insert(call.plan->graph_id());
      return Result::FromProto(reply_.result());
    }
    absl::Status error = FromErrorProto(reply_.error());
    if (error.ok()) return absl::InternalError("the reply is empty");
    if (call.is_repeatable() && !is_cancelled_ && HasReason(error, Reason::kGraphNotFound)) {
      known_graph_ids_.erase(request.graph_id());
      v1::ExecuteRequest with_graph = request;
      *with_graph.mutable_graph() = call.plan->source_->request.graph();
      const absl::StatusOr<v1::ExecuteResponse> response =
          connection_->transport().Call(&Stub::Execute, with_graph, Idempotence::kNone);
      if (response.ok()) return Result::FromProto(*response);
      error = response.status();
    }
    return connection_->lease().Explain(std::move(error), LeasedIds(request));
  }

  // Honours the server's pushback, and says whether the refused call will be sent again.
  bool HoldForRetry(Call& call, const v1::Error& error) {
    if (!error.has_retry_after_ms()) return false;
    const std::optional<absl::Time> next = call.retry.After(error);
    if (!next) return false;
    pause_end_ = *next;
    if (unanswered_.size() > 1) return false;
    if (call.request.depends_on_previous() && previous_failed_) return false;
    call.request.set_depends_on_previous(false);  // It would depend on its own refusal.
    is_last_held_ = true;
    return true;
  }

  // Held by each public method: the thread that sent a call may come back to wait for it after
  // another has taken the stream over.
  mutable absl::Mutex mutex_;
  std::thread::id sender_;  // Of the last call on a resident tensor.

  bool writing_ = false;
  bool reading_ = false;
  bool finishing_ = false;
  bool has_more_replies_ = true;
  bool timed_out_ = false;
  bool is_cancelled_ = false;

  const std::shared_ptr<Connection> connection_;
  const ClientOptions& options_;
  grpc::CompletionQueue queue_;
  const std::unique_ptr<grpc::ClientContext> context_;
  const std::unique_ptr<
      grpc::ClientAsyncReaderWriter<v1::ExecuteStreamRequest, v1::ExecuteStreamResponse>>
      rpc_;
  v1::ExecuteStreamResponse reply_;
  grpc::Status status_;

  std::deque<absl::StatusOr<Result>> outcomes_;  // Of the oldest pending calls.
  std::deque<Call> unanswered_;                  // The others.
  bool is_last_held_ = false;                    // The last of those is yet to be written,
  absl::Time pause_end_ = absl::InfinitePast();  // and not before this.
  bool previous_failed_ = false;
  bool previous_was_mended_ = false;  // It failed on the stream, and succeeded with its graph.

  absl::flat_hash_set<std::string> known_graph_ids_;  // To the server, when it last said.
  int64_t repeatable_calls_ = 0;                      // Among the unanswered.
  bool always_sends_graphs_ = false;
};

Stream::Stream(std::shared_ptr<Connection> connection)
    : rpc_(MakeForkSafe<Rpc>(std::move(connection))) {}
Stream::Stream(Stream&& other) noexcept = default;
Stream& Stream::operator=(Stream&& other) noexcept = default;
Stream::~Stream() = default;

absl::Status Stream::Send(const Plan& plan, Bindings bindings, const SendOptions& options) {
  v1::ExecuteRequest request = plan.NewRequest(std::move(bindings));
  Accesses accesses = plan.AccessesOf(request.bindings());
  return rpc_->Send(std::move(request), plan, std::move(accesses), options);
}

absl::Status Stream::Send(v1::ExecuteRequest call, const SendOptions& options) {
  Accesses accesses;  // Without the plan, any of the tensors may be an output.
  for (const std::string& id : LeasedIds(call)) accesses.AddWrite(id);
  return rpc_->Send(std::move(call), std::nullopt, std::move(accesses), options);
}

absl::StatusOr<Result> Stream::Receive() { return rpc_->Receive(); }

int64_t Stream::pending() const { return rpc_->pending(); }

}  // namespace kernelwire::client
