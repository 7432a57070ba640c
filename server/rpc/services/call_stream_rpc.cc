#include "server/rpc/services/call_stream_rpc.h"

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/call_stream.h"

namespace kernelwire {
namespace {

// Reading pauses while this many calls, or bytes of their messages, are not answered and sent.
constexpr int kMaxOpenCalls = 64;
constexpr size_t kMaxOpenBytes = size_t{64} << 20;

class CallStreamRpc final : public Rpc {
 public:
  CallStreamRpc(const Route& route, ReadCall read_call) : Rpc(route), read_call_(read_call) {}

 private:
  struct Answer {
    Quota::Share held;
    grpc::ByteBuffer bytes;
  };

  void Begin() override {
    calls_ = std::make_shared<CallStream>(route().engine, caller());
    absl::ReleasableMutexLock lock(mutex_);
    Advance(lock);
  }

  // Starts whichever operations the state calls for. They make system calls, so it unlocks first.
  void Advance(absl::ReleasableMutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::optional<Answer> answer;
    grpc::WriteOptions options;
    if (!writing_ && !answers_.empty()) {
      writing_ = true;
      answer.emplace(std::move(answers_.front().held)).bytes.Swap(&answers_.front().bytes);
      answers_.pop_front();
      if (!answers_.empty()) options.set_buffer_hint();  // They leave in one packet.
    }
    const bool reads =
        !reading_ && !input_ended_ && open_calls_ < kMaxOpenCalls && open_bytes_ < kMaxOpenBytes;
    reading_ |= reads;
    const std::optional<absl::Status> ending =
        input_ended_ && open_calls_ == 0 ? std::optional(input_status_) : std::nullopt;
    lock.Release();

    if (answer) {
      const size_t bytes = answer->bytes.Length();
      Write(answer->bytes, [this, bytes](bool /*ok*/) { OnWritten(bytes); }, options);
    }
    if (reads) Read(incoming_, [this](bool ok) { OnRead(ok); });
    if (ending) Finish(*ending);
  }

  void OnRead(bool ok) {
    const size_t bytes = incoming_.Length();
    const absl::Status parsed = ok ? Submit(bytes) : absl::OkStatus();

    absl::ReleasableMutexLock lock(mutex_);
    reading_ = false;
    input_ended_ = !ok || !parsed.ok();
    input_status_ = parsed;
    Advance(lock);
  }

  absl::Status Submit(size_t bytes) {
    const auto parse = [this](google::protobuf::MessageLite& to) { return Parse(incoming_, to); };
    ABSL_ASSIGN_OR_RETURN(StreamedCall call, read_call_(route().engine.models(), parse));
    {
      const absl::MutexLock lock(mutex_);
      ++open_calls_;
      open_bytes_ += bytes;
    }
    auto answer = [this, self = shared_from_this(), bytes, parsed_bytes = TakeParsedBytes(),
                   to_answer = std::move(call.to_answer),
                   arrival = Clock::now()](absl::StatusOr<v1::ExecuteResponse> result) mutable {
      parsed_bytes = {};
      CountStreamedCall(result.status(), arrival);
      OnAnswered(bytes, to_answer(std::move(result)));
    };
    calls_->Submit(std::move(call.request), std::move(answer));
    return absl::OkStatus();
  }

  void OnAnswered(size_t request_bytes, grpc::ByteBuffer answer) {
    Quota::Share held = Hold(answer);
    absl::ReleasableMutexLock lock(mutex_);
    open_bytes_ = open_bytes_ - request_bytes + answer.Length();
    answers_.emplace_back(std::move(held)).bytes.Swap(&answer);
    Advance(lock);
  }

  // After a cancel, reads and writes fail at once, so the stream runs down by the usual path.
  void OnWritten(size_t bytes) {
    calls_->Sent();
    absl::ReleasableMutexLock lock(mutex_);
    writing_ = false;
    --open_calls_;
    open_bytes_ -= bytes;
    Advance(lock);
  }

  const ReadCall read_call_;
  std::shared_ptr<CallStream> calls_;
  grpc::ByteBuffer incoming_;

  absl::Mutex mutex_;
  std::deque<Answer> answers_ ABSL_GUARDED_BY(mutex_);
  int open_calls_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t open_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool input_ended_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status input_status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

Route::Factory CallStreamFactory(ReadCall read_call) {
  return
      [read_call](const Route& route) { return std::make_shared<CallStreamRpc>(route, read_call); };
}

}  // namespace kernelwire
