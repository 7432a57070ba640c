#include "server/rpc/services/token_stream_rpc.h"

#include <utility>

namespace kernelwire {
namespace {

// Well within what a stock client accepts.
constexpr int64_t kMaxMergedBytes = int64_t{256} << 10;

}  // namespace

void TokenStreamRpc::BufferOutput() {
  const absl::MutexLock lock(mutex_);
  buffers_ = true;
}

void TokenStreamRpc::Queue(v1::GenerateResponse message) {
  const auto bytes = static_cast<int64_t>(message.ByteSizeLong());
  absl::ReleasableMutexLock lock(mutex_);
  if (end_) return;
  if (unsent_.empty() || unsent_.back().bytes + bytes > kMaxMergedBytes) {
    unsent_.push_back({std::move(message), bytes});
  } else {
    Unsent& last = unsent_.back();
    last.message.MergeFrom(message);
    last.held = route().engine.admission().Hold(caller().tenant, last.bytes += bytes);
  }
  Advance(lock);
}

void TokenStreamRpc::End(absl::Status status) {
  absl::ReleasableMutexLock lock(mutex_);
  if (!end_) end_ = std::move(status);
  Advance(lock);
}

// After a cancel, writes fail at once, so the stream runs down by the usual path.
void TokenStreamRpc::Advance(absl::ReleasableMutexLock& lock) {
  if (is_writing_ || (!end_ && (unsent_.empty() || buffers_))) return;
  is_writing_ = true;
  if (unsent_.empty()) {
    const absl::Status end = *end_;
    lock.Release();
    return end.ok() ? Succeed() : Finish(end);
  }
  const Unsent next = std::move(unsent_.front());
  unsent_.pop_front();
  lock.Release();

  const absl::StatusOr<grpc::ByteBuffer> bytes = Encode(next.message);
  if (!bytes.ok()) return Finish(bytes.status());
  Write(*bytes, [this](bool /*ok*/) {
    absl::ReleasableMutexLock lock(mutex_);
    is_writing_ = false;
    Advance(lock);
  });
}

}  // namespace kernelwire
