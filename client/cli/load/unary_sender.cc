#include <memory>
#include <optional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "client/cli/load/event_loop.h"
#include "client/cli/load/sender.h"
#include "grpcpp/alarm.h"

namespace kernelwire::cli::load {
namespace {

class UnarySender final : public Sender {
 public:
  UnarySender(Channel channel, Done done) : channel_(channel), done_(std::move(done)) {}

  void Send(const Call& call) override {
    const auto rpc = std::make_shared<Rpc>(call, channel_.transport.NewStreamContext());
    rpc->context->set_deadline(ToSystemTime(call.deadline));
    {
      const absl::MutexLock lock(mutex_);
      open_.insert(rpc->context.get());
      if (is_closed_) rpc->context->TryCancel();
    }
    rpc->reader =
        channel_.stub.AsyncExecute(rpc->context.get(), call.variant->request.call(), loop_.queue());
    if (call.cancel_at) {
      void* cancel = loop_.Then([rpc](bool is_due) {
        if (is_due) rpc->context->TryCancel();
      });
      rpc->alarm.emplace().Set(loop_.queue(), ToSystemTime(*call.cancel_at), cancel);
    }
    rpc->reader->Finish(&rpc->response, &rpc->status,
                        loop_.Then([this, rpc](bool /*ok*/) { End(*rpc); }));
  }

  void Close() override {
    const absl::MutexLock lock(mutex_);
    is_closed_ = true;
    for (grpc::ClientContext* context : open_) context->TryCancel();
  }

 private:
  struct Rpc {
    Call call;
    std::unique_ptr<grpc::ClientContext> context;
    std::unique_ptr<grpc::ClientAsyncResponseReader<v1::ExecuteResponse>> reader;
    std::optional<grpc::Alarm> alarm;
    v1::ExecuteResponse response;
    grpc::Status status;
  };

  void End(Rpc& rpc) {
    {
      const absl::MutexLock lock(mutex_);
      open_.erase(rpc.context.get());
    }
    if (rpc.alarm) rpc.alarm->Cancel();
    done_(rpc.call, ToStatus(rpc.status.error_code(), rpc.status.error_message()), rpc.response);
  }

  const Channel channel_;
  const Done done_;
  absl::Mutex mutex_;
  absl::flat_hash_set<grpc::ClientContext*> open_ ABSL_GUARDED_BY(mutex_);
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
  EventLoop loop_;  // Last, because its events use the rest.
};

}  // namespace

std::unique_ptr<Sender> NewUnarySender(Channel channel, Sender::Done done) {
  return std::make_unique<UnarySender>(channel, std::move(done));
}

}  // namespace kernelwire::cli::load
