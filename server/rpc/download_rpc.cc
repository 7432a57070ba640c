#include <memory>

#include "server/engine/download.h"
#include "server/rpc/kernel_service.h"

namespace kernelwire {
namespace {

// Fetches a chunk, sends it, and only then fetches the next, so nothing here runs concurrently.
class DownloadRpc final : public Rpc {
 public:
  using Rpc::Rpc;

 private:
  void Accept(void* tag) override {
    route().service.RequestAsyncServerStreaming(route().method, &context(), &request_, &writer_,
                                                &route().queue, &route().queue, tag);
  }

  void Begin() override {
    v1::DownloadRequest request;
    absl::Status status = Parse(request_, request);
    if (status.ok()) status = download_.Open(request);
    status.ok() ? SendNext() : Finish(status);
  }

  void SendNext() {
    if (!download_.has_next()) return Finish(absl::OkStatus());
    download_.Next([this, self = shared_from_this()](absl::StatusOr<v1::DownloadResponse> next) {
      const auto bytes = next.ok() ? Serialize(*next) : next.status();
      if (!bytes.ok()) return Finish(bytes.status());
      writer_.Write(*bytes, Then([this](bool ok) { ok ? SendNext() : Finish(Cancelled()); }));
    });
  }

  void Finish(const absl::Status& status) { writer_.Finish(ToGrpc(status), Then()); }

  grpc::ByteBuffer request_;
  grpc::ServerAsyncWriter<grpc::ByteBuffer> writer_{&context()};
  Download download_{route().engine, caller()};
};

}  // namespace

std::shared_ptr<Rpc> NewDownloadRpc(const Route& route) {
  return std::make_shared<DownloadRpc>(route);
}

}  // namespace kernelwire
