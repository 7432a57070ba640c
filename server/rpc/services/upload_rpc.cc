#include <cstddef>
#include <memory>
#include <optional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/tensors/upload.h"
#include "server/rpc/services/kernel_service.h"

namespace kernelwire {
namespace {

// Reading pauses while this many chunks, or bytes, are on their way to the device.
constexpr int kMaxOpenChunks = 3;
constexpr size_t kMaxOpenBytes = size_t{32} << 20;

class UploadRpc final : public Rpc {
 public:
  using Rpc::Rpc;

 private:
  void Begin() override {
    upload_.emplace(route().engine.tensors(), caller());
    const absl::MutexLock lock(mutex_);
    Advance();
  }

  bool ended() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return input_ended_ || !status_.ok(); }

  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (appending_) return;
    if (ended()) {
      if (open_chunks_ == 0) Conclude();
    } else if (!reading_ && open_chunks_ < max_open_chunks_ && open_bytes_ < kMaxOpenBytes) {
      reading_ = true;
      Read(incoming_, [this](bool ok) { OnRead(ok); });
    }
  }

  void OnRead(bool ok) {
    const size_t bytes = incoming_.Length();
    v1::UploadRequest request;
    const absl::Status parsed = ok ? Parse(incoming_, request) : absl::OkStatus();
    {
      const absl::MutexLock lock(mutex_);
      if (ended()) return;  // A chunk failed while this read was under way.
      input_ended_ = !ok;
      status_ = parsed;
      if (ended()) return Advance();
      ++open_chunks_;
      open_bytes_ += bytes;
      appending_ = true;
    }
    upload_->Append(std::move(request),
                    [this, self = shared_from_this(), bytes](const absl::Status& appended) {
                      const absl::MutexLock lock(mutex_);
                      status_.Update(appended);
                      max_open_chunks_ = kMaxOpenChunks;
                      --open_chunks_;
                      open_bytes_ -= bytes;
                      Advance();
                    });
    // Only now may the next message be read, since another thread could append it first.
    const absl::MutexLock lock(mutex_);
    reading_ = appending_ = false;
    Advance();
  }

  void Conclude() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const absl::StatusOr<v1::UploadResponse> response = upload_->Finish(status_);
    Reply(response.ok() ? Serialize(*response) : response.status(), [this](bool is_sent) {
      if (!is_sent) upload_->Abandon();
    });
  }

  grpc::ByteBuffer incoming_;
  std::optional<Upload> upload_;

  absl::Mutex mutex_;
  int max_open_chunks_ ABSL_GUARDED_BY(mutex_) = 1;  // Until the first has opened the target.
  int open_chunks_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t open_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool appending_ ABSL_GUARDED_BY(mutex_) = false;
  bool input_ended_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<Rpc> NewUploadRpc(const Route& route) { return std::make_shared<UploadRpc>(route); }

}  // namespace kernelwire
