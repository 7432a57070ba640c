#include "client/cpp/stream.h"

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "client/cpp/connection.h"
#include "grpcpp/completion_queue.h"

namespace kernelwire::client {
namespace {

// After this long, being woken is a small part of the wait.
constexpr absl::Duration kLongestSpin = absl::Milliseconds(50);

}  // namespace

// One ExecuteStream call on a completion queue of its own. Until the call ends, a read is always in
// flight, so a server that waits for us to read never blocks our writes for good.
class Stream::Rpc {
 public:
  explicit Rpc(std::shared_ptr<Connection> connection)
      : connection_(std::move(connection)),
        context_(connection_->NewContext(absl::InfiniteDuration())),
        call_(connection_->stub().AsyncExecuteStream(context_.get(), &queue_, Begin(writing_))) {
    call_->Read(&reply_, Begin(reading_));
  }

  ~Rpc() {
    context_->TryCancel();
    PollUntil([this] { return has_ended() && !writing_; });
    queue_.Shutdown();
  }

  absl::Status Send(const Plan& plan, Bindings bindings, const SendOptions& options) {
    PollUntil([this] { return !writing_ && !finishing_; });
    if (has_ended()) return EndStatus();

    v1::ExecuteStreamRequest request;
    request.set_depends_on_previous(options.depends_on_previous);
    v1::ExecuteRequest& call = *request.mutable_call() = plan.NewRequest(std::move(bindings));
    // Repeating a call would break the order, so the graph goes along until the stream pins it.
    if (call.has_graph_id() && !pinned_graph_ids_.contains(call.graph_id())) {
      *call.mutable_graph() = plan.source_->graph;
    }
    call_->Write(request, Begin(writing_));
    unanswered_.push_back(plan);
    return absl::OkStatus();
  }

  absl::StatusOr<Result> Receive() {
    if (pending() == 0) return absl::FailedPreconditionError("the stream has no call to receive");
    PollUntil([this] { return !outcomes_.empty() || has_ended(); });
    if (outcomes_.empty()) {
      unanswered_.pop_front();
      return EndStatus();
    }
    absl::StatusOr<Result> outcome = std::move(outcomes_.front());
    outcomes_.pop_front();
    return outcome;
  }

  int64_t pending() const { return std::ssize(unanswered_) + std::ssize(outcomes_); }

 private:
  // An operation's tag is the flag that is set while it is in flight.
  static void* Begin(bool& in_flight) {
    in_flight = true;
    return &in_flight;
  }

  bool has_ended() const { return !reading_ && !finishing_; }

  absl::Status EndStatus() const {
    if (timed_out_) return absl::DeadlineExceededError("the stream timed out");
    return status_.ok() ? absl::UnavailableError("the server ended the stream") : FromGrpc(status_);
  }

  // `done` must become true when the call ends, because a timeout cancels it.
  void PollUntil(absl::FunctionRef<bool()> done) {
    const ClientOptions& options = connection_->options();
    const absl::Time start = absl::Now();
    const absl::Time spin_end = options.low_latency ? start + kLongestSpin : absl::InfinitePast();
    while (!done()) {
      const absl::Time deadline =
          timed_out_ ? absl::InfiniteFuture() : start + options.call_timeout;
      const absl::Time wake = absl::Now() < spin_end ? absl::UnixEpoch() : deadline;
      void* tag = nullptr;
      bool ok = false;
      if (queue_.AsyncNext(&tag, &ok, absl::ToChronoTime(wake)) ==
          grpc::CompletionQueue::GOT_EVENT) {
        OnEvent(tag, ok);
      } else if (absl::Now() >= deadline) {
        timed_out_ = true;
        context_->TryCancel();
      }
    }
  }

  // A failed write needs no handling: the read fails as well.
  void OnEvent(void* tag, bool ok) {
    *static_cast<bool*>(tag) = false;
    if (tag != &reading_) return;
    if (ok) {
      TakeReply();
      call_->Read(&reply_, Begin(reading_));
    } else {
      call_->Finish(&status_, Begin(finishing_));
    }
  }

  void TakeReply() {
    if (unanswered_.empty()) return context_->TryCancel();  // A reply to nothing.
    const Plan& plan = unanswered_.front();
    if (reply_.has_result()) {
      outcomes_.emplace_back(Result::FromProto(reply_.result()));
      if (!plan.bound_) pinned_graph_ids_.insert(plan.graph_id());
    } else {
      const absl::Status error = FromErrorProto(reply_.error());
      outcomes_.emplace_back(error.ok() ? absl::InternalError("the reply is empty") : error);
      if (HasReason(error, Reason::kGraphNotFound)) pinned_graph_ids_.erase(plan.graph_id());
    }
    unanswered_.pop_front();
  }

  bool writing_ = false;
  bool reading_ = false;
  bool finishing_ = false;
  bool timed_out_ = false;

  const std::shared_ptr<Connection> connection_;
  grpc::CompletionQueue queue_;
  const std::unique_ptr<grpc::ClientContext> context_;
  const std::unique_ptr<
      grpc::ClientAsyncReaderWriter<v1::ExecuteStreamRequest, v1::ExecuteStreamResponse>>
      call_;
  v1::ExecuteStreamResponse reply_;
  grpc::Status status_;

  std::deque<absl::StatusOr<Result>> outcomes_;  // Of the oldest pending calls.
  std::deque<Plan> unanswered_;                  // Of the others; this keeps bound plans alive.
  absl::flat_hash_set<std::string> pinned_graph_ids_;
};

Stream::Stream(std::shared_ptr<Connection> connection)
    : rpc_(std::make_unique<Rpc>(std::move(connection))) {}
Stream::Stream(Stream&& other) noexcept = default;
Stream& Stream::operator=(Stream&& other) noexcept = default;
Stream::~Stream() = default;

absl::Status Stream::Send(const Plan& plan, Bindings bindings, const SendOptions& options) {
  return rpc_->Send(plan, std::move(bindings), options);
}

absl::StatusOr<Result> Stream::Receive() { return rpc_->Receive(); }

int64_t Stream::pending() const { return rpc_->pending(); }

}  // namespace kernelwire::client
