#include <algorithm>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "client/cli/load/event_loop.h"
#include "client/cli/load/sender.h"
#include "grpcpp/alarm.h"

namespace kernelwire::cli::load {
namespace {

class StreamSender final : public Sender {
 public:
  StreamSender(Channel channel, int streams, Done done)
      : channel_(channel), done_(std::move(done)), streams_(streams) {}
  ~StreamSender() override { Close(); }

  // On the stream with the fewest unanswered calls.
  void Send(const Call& call) override {
    const absl::MutexLock lock(mutex_);
    RpcPtr& rpc = *std::ranges::min_element(
        streams_, {}, [](const RpcPtr& each) { return each ? each->unanswered.size() : 0; });
    if (!rpc) rpc = Open();
    rpc->unanswered.push_back(call);
    WriteNext(rpc);
    Watch(rpc);
  }

  void Close() override {
    const absl::MutexLock lock(mutex_);
    is_closed_ = true;
    for (const RpcPtr& rpc : streams_) {
      if (rpc) rpc->context->TryCancel();
    }
  }

 private:
  struct Rpc {
    std::unique_ptr<grpc::ClientContext> context;
    std::unique_ptr<
        grpc::ClientAsyncReaderWriter<v1::ExecuteStreamRequest, v1::ExecuteStreamResponse>>
        stream;
    v1::ExecuteStreamResponse reply;
    grpc::Status status;

    // Guarded by mutex_ for as long as the RPC is in streams_.
    std::deque<Call> unanswered;
    size_t written = 0;  // How many of those have been handed to gRPC.
    bool is_writing = true;
    grpc::Alarm alarm;
    bool is_watched = false;
    bool has_timed_out = false;
    bool has_ended = false;
  };
  using RpcPtr = std::shared_ptr<Rpc>;

  RpcPtr Open() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    auto rpc = std::make_shared<Rpc>(channel_.transport.NewStreamContext());
    if (is_closed_) rpc->context->TryCancel();
    rpc->stream = channel_.stub.AsyncExecuteStream(rpc->context.get(), loop_.queue(), Written(rpc));
    Read(rpc);
    return rpc;
  }

  void WriteNext(const RpcPtr& rpc) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (rpc->is_writing || rpc->has_ended || rpc->written == rpc->unanswered.size()) return;
    rpc->is_writing = true;
    const Call& call = rpc->unanswered[rpc->written++];
    grpc::WriteOptions options;
    if (rpc->written < rpc->unanswered.size()) options.set_buffer_hint();  // They leave together.
    rpc->stream->Write(call.variant->request, options, Written(rpc));
  }

  // After a failed write there are no more, and the read fails as well.
  void* Written(const RpcPtr& rpc) {
    return loop_.Then([this, rpc](bool ok) {
      const absl::MutexLock lock(mutex_);
      rpc->is_writing = !ok;
      WriteNext(rpc);
    });
  }

  // Cancels the stream if its oldest call passes its deadline.
  void Watch(const RpcPtr& rpc) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (rpc->is_watched || rpc->has_ended || rpc->unanswered.empty()) return;
    rpc->is_watched = true;
    void* look = loop_.Then([this, rpc](bool /*ok*/) {
      const absl::MutexLock lock(mutex_);
      if (rpc->has_ended) return;
      if (!rpc->unanswered.empty() && rpc->unanswered.front().deadline <= Clock::now()) {
        rpc->has_timed_out = true;
        return rpc->context->TryCancel();
      }
      rpc->is_watched = false;
      Watch(rpc);
    });
    rpc->alarm.Set(loop_.queue(), ToSystemTime(rpc->unanswered.front().deadline), look);
  }

  void Read(const RpcPtr& rpc) {
    rpc->stream->Read(&rpc->reply, loop_.Then([this, rpc](bool ok) {
      if (!ok) return End(rpc);
      TakeReply(*rpc);
      Read(rpc);
    }));
  }

  void TakeReply(Rpc& rpc) {
    Call call;
    {
      const absl::MutexLock lock(mutex_);
      if (rpc.written == 0) return rpc.context->TryCancel();  // A reply to nothing.
      --rpc.written;
      call = rpc.unanswered.front();
      rpc.unanswered.pop_front();
    }
    const v1::Error& error = rpc.reply.error();
    done_(call, ToStatus(error.code(), error.message()), rpc.reply.result());
  }

  void End(const RpcPtr& rpc) {
    const absl::MutexLock lock(mutex_);
    rpc->has_ended = true;
    if (rpc->is_watched) rpc->alarm.Cancel();
    std::ranges::replace(streams_, rpc, RpcPtr());
    rpc->stream->Finish(&rpc->status, loop_.Then([this, rpc](bool /*ok*/) {
      absl::Status status = ToStatus(rpc->status.error_code(), rpc->status.error_message());
      if (status.ok()) status = absl::UnavailableError("the server ended the stream");
      if (rpc->has_timed_out) status = absl::DeadlineExceededError("the stream timed out");
      for (const Call& call : rpc->unanswered) done_(call, status, {});
    }));
  }

  const Channel channel_;
  const Done done_;
  absl::Mutex mutex_;
  std::vector<RpcPtr> streams_ ABSL_GUARDED_BY(mutex_);  // Null where none is open.
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
  EventLoop loop_;  // Last, because its events use the rest.
};

}  // namespace

std::unique_ptr<Sender> NewStreamSender(Channel channel, int streams, Sender::Done done) {
  return std::make_unique<StreamSender>(channel, streams, std::move(done));
}

}  // namespace kernelwire::cli::load
