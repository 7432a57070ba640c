// The senders that make an RPC for each call: to Execute, and to Generate.

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "client/cli/load/event_loop.h"
#include "client/cli/load/sender.h"
#include "grpcpp/alarm.h"

namespace kernelwire::cli::load {
namespace {

template <template <typename> typename Reader, typename Response>
struct RpcOf {
  Call call;
  std::unique_ptr<grpc::ClientContext> context;
  std::unique_ptr<Reader<Response>> reader;
  std::optional<grpc::Alarm> alarm;
  Response response;
  grpc::Status status;
};

// The RPCs that have not ended, with their deadlines and cancellations. Thread-safe.
class OpenRpcs {
 public:
  template <typename Rpc>
  std::shared_ptr<Rpc> Open(const Call& call, client::Transport& transport, EventLoop& loop) {
    auto rpc = std::make_shared<Rpc>();
    rpc->call = call;
    rpc->context = transport.NewStreamContext();
    rpc->context->set_deadline(ToSystemTime(call.deadline));
    if (call.cancel_at) {
      void* cancel = loop.Then([rpc](bool is_due) {
        if (is_due) rpc->context->TryCancel();
      });
      rpc->alarm.emplace().Set(loop.queue(), ToSystemTime(*call.cancel_at), cancel);
    }
    const absl::MutexLock lock(mutex_);
    open_.insert(rpc->context.get());
    if (is_closed_) rpc->context->TryCancel();
    return rpc;
  }

  // For an RPC that has finished. Returns its status.
  absl::Status End(auto& rpc) {
    if (rpc.alarm) rpc.alarm->Cancel();
    const absl::MutexLock lock(mutex_);
    open_.erase(rpc.context.get());
    return ToStatus(rpc.status.error_code(), rpc.status.error_message());
  }

  void Close() {
    const absl::MutexLock lock(mutex_);
    is_closed_ = true;
    for (grpc::ClientContext* context : open_) context->TryCancel();
  }

 private:
  absl::Mutex mutex_;
  absl::flat_hash_set<grpc::ClientContext*> open_ ABSL_GUARDED_BY(mutex_);
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
};

class UnarySender final : public Sender {
 public:
  UnarySender(Channel channel, Done done) : channel_(channel), done_(std::move(done)) {}

  void Send(const Call& call) override {
    const auto rpc = rpcs_.Open<Rpc>(call, channel_.transport, loop_);
    rpc->reader =
        channel_.stub.AsyncExecute(rpc->context.get(), call.variant->request.call(), loop_.queue());
    rpc->reader->Finish(&rpc->response, &rpc->status, loop_.Then([this, rpc](bool /*ok*/) {
      done_(rpc->call, rpcs_.End(*rpc), rpc->response);
    }));
  }

  void Close() override { rpcs_.Close(); }

 private:
  using Rpc = RpcOf<grpc::ClientAsyncResponseReader, v1::ExecuteResponse>;

  const Channel channel_;
  const Done done_;
  OpenRpcs rpcs_;
  EventLoop loop_;  // Last, because its events use the rest.
};

class GenerateSender final : public Sender {
 public:
  GenerateSender(Channel channel, const Prompts& prompts, OnTokens on_tokens, Done done)
      : channel_(channel),
        prompts_(prompts),
        on_tokens_(std::move(on_tokens)),
        done_(std::move(done)) {}

  void Send(const Call& call) override {
    const auto rpc = rpcs_.Open<Rpc>(call, channel_.transport, loop_);
    rpc->reader = channel_.stub.PrepareAsyncGenerate(rpc->context.get(),
                                                     prompts_.NewRequest(call.seed), loop_.queue());
    rpc->reader->StartCall(loop_.Then([this, rpc](bool ok) { ok ? Read(rpc) : Finish(rpc); }));
  }

  void Close() override { rpcs_.Close(); }

 private:
  struct Rpc : RpcOf<grpc::ClientAsyncReader, v1::GenerateResponse> {
    Output output;
  };

  void Read(const std::shared_ptr<Rpc>& rpc) {
    rpc->reader->Read(&rpc->response, loop_.Then([this, rpc](bool ok) {
      if (!ok) return Finish(rpc);
      if (!rpc->response.tokens().empty()) Take(*rpc);
      Read(rpc);
    }));
  }

  void Take(Rpc& rpc) {
    const Clock::time_point now = Clock::now();
    on_tokens_(rpc.call, rpc.output, rpc.response, now);
    if (rpc.output.tokens == 0) rpc.output.first_at = now;
    rpc.output.last_at = now;
    rpc.output.tokens += rpc.response.tokens_size();
  }

  void Finish(const std::shared_ptr<Rpc>& rpc) {
    rpc->reader->Finish(&rpc->status, loop_.Then([this, rpc](bool /*ok*/) {
      absl::Status status = rpcs_.End(*rpc);
      if (status.ok() && rpc->output.tokens != prompts_.new_tokens()) {
        status = absl::DataLossError(
            absl::StrCat("it got ", rpc->output.tokens, " tokens of ", prompts_.new_tokens()));
      }
      done_(rpc->call, status, {});
    }));
  }

  const Channel channel_;
  const Prompts& prompts_;
  const OnTokens on_tokens_;
  const Done done_;
  OpenRpcs rpcs_;
  EventLoop loop_;  // Last, because its events use the rest.
};

}  // namespace

std::unique_ptr<Sender> NewUnarySender(Channel channel, Sender::Done done) {
  return std::make_unique<UnarySender>(channel, std::move(done));
}

std::unique_ptr<Sender> NewGenerateSender(Channel channel, const Prompts& prompts,
                                          OnTokens on_tokens, Sender::Done done) {
  return std::make_unique<GenerateSender>(channel, prompts, std::move(on_tokens), std::move(done));
}

}  // namespace kernelwire::cli::load
