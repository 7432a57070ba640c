#include <atomic>
#include <memory>
#include <optional>
#include <utility>

#include "server/engine/tensors/download.h"
#include "server/rpc/services/kernel_service.h"

namespace kernelwire {
namespace {

// Fetches each chunk from the device while it sends the one before.
class DownloadRpc final : public Rpc {
 public:
  using Rpc::Rpc;

 private:
  void Begin() override {
    download_.emplace(route().engine.tensors(), caller());
    ReadRequest([this](grpc::ByteBuffer& bytes) {
      v1::DownloadRequest request;
      absl::Status status = Parse(bytes, request);
      if (status.ok()) status = download_->Open(request);
      status.ok() ? Fetch() : Finish(status);
    });
  }

  void Fetch() {
    download_->Next([this, self = shared_from_this()](absl::StatusOr<v1::DownloadResponse> next) {
      fetched_ = next.ok() ? Serialize(*next) : next.status();
      Join();
    });
  }

  // Called when a fetch or a write ends. The later of the two goes on.
  void Join() {
    if (--under_way_ > 0) return;
    if (!was_written_) return Finish(Cancelled());
    if (!fetched_) return Finish(absl::OkStatus());
    const absl::StatusOr<grpc::ByteBuffer> chunk = *std::exchange(fetched_, std::nullopt);
    if (!chunk.ok()) return Finish(chunk.status());

    const bool has_next = download_->has_next();
    under_way_ = has_next ? 2 : 1;
    if (has_next) Fetch();
    Write(*chunk, [this](bool ok) {
      was_written_ = ok;
      Join();
    });
  }

  std::optional<Download> download_;
  std::optional<absl::StatusOr<grpc::ByteBuffer>> fetched_;
  bool was_written_ = true;
  std::atomic<int> under_way_ = 1;
};

}  // namespace

std::shared_ptr<Rpc> NewDownloadRpc(const Route& route) {
  return std::make_shared<DownloadRpc>(route);
}

}  // namespace kernelwire
