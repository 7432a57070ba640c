#include "client/cpp/internal/region_write.h"

#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "client/cpp/internal/call_order.h"
#include "client/cpp/internal/transfers.h"
#include "graph/validate/fault.h"

namespace kernelwire::client {
namespace {

// Only the server's answer shows that no chunk of a stripe can land any more. So the RPCs have no
// deadline: when the caller gives up, they send no more chunks and go on waiting for that answer.
class RegionWrite final : public InFlight {
 public:
  RegionWrite(std::shared_ptr<Connection> connection, std::string tensor_id)
      : connection_(std::move(connection)), tensor_id_(std::move(tensor_id)) {}
  ~RegionWrite() override { cancelled_.request_stop(); }

  absl::Status Run(int64_t offset_bytes, const absl::Cord& bytes) {
    Transport& transport = connection_->transport();
    const absl::Time deadline = absl::Now() + transport.options().call_timeout;
    const int count = StripeCount(transport.options(), std::ssize(bytes));
    if (count > 1) ABSL_RETURN_IF_ERROR(transport.FlushCancellations());

    const int64_t chunks = (std::ssize(bytes) + kChunkBytes - 1) / kChunkBytes;
    open_stripes_ = count;
    for (int index = 0; index < count; ++index) {
      const int64_t begin = chunks * index / count * kChunkBytes;
      const int64_t end = chunks * (index + 1) / count * kChunkBytes;
      Stub* stub = count == 1 ? &transport.stub() : &transport.upload_stub(index);
      auto write = [this, stub, at = offset_bytes + begin,
                    stripe = bytes.Subcord(begin, end - begin)] { WriteStripe(*stub, at, stripe); };
      if (count == 1 && deadline == absl::InfiniteFuture()) {
        write();
      } else {
        threads_.emplace_back(std::move(write));
      }
    }

    const absl::MutexLock lock(mutex_);
    if (!AwaitStripes(deadline)) status_.Update(absl::DeadlineExceededError("the write timed out"));
    stopped_.request_stop();
    // The other stripes may have been written.
    return !status_.ok() && (count > 1 || open_stripes_ > 0) ? MarkRunBegan(status_) : status_;
  }

  bool may_still_land() const {
    const absl::MutexLock lock(mutex_);
    return open_stripes_ > 0 || was_cut_off_;
  }

  absl::Status AwaitBefore(const Accesses& next, absl::Time deadline) override {
    if (const absl::MutexLock lock(mutex_); !AwaitStripes(deadline)) {
      return absl::DeadlineExceededError(
          "the server has yet to end an earlier write that timed out");
    }
    if (!may_still_land()) {
      ForgetAbandonedWrite(tensor_id_, this);
      return absl::OkStatus();
    }
    if (!next.Writes(tensor_id_)) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(connection_->lease().CheckHeld({&tensor_id_, 1}, "tensor_id"));
    return absl::FailedPreconditionError(
        "the connection broke during an earlier write to this tensor, whose bytes may yet arrive, "
        "so the tensor can only be read: write to a new one");
  }

 private:
  bool AwaitStripes(absl::Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto have_ended = [this] { return open_stripes_ == 0; };
    return mutex_.AwaitWithDeadline(absl::Condition(&have_ended), deadline);
  }

  void WriteStripe(Stub& stub, int64_t offset_bytes, const absl::Cord& bytes) {
    Transport& transport = connection_->transport();
    v1::UploadRequest target;
    target.mutable_region()->set_tensor_id(tensor_id_);
    target.mutable_region()->set_offset_bytes(offset_bytes);
    bool has_sent = false;
    const auto attempt = [&](grpc::ClientContext& context) {
      // A repeat is not worth making once the write has failed.
      if (has_sent && stopped_.stop_requested()) return grpc::Status(grpc::ABORTED, "");
      const std::stop_callback cancel(cancelled_.get_token(), [&] { context.TryCancel(); });
      v1::UploadResponse response;
      const auto writer = stub.Upload(&context, &response);
      has_sent = SendChunks(transport, *writer, target, bytes, stopped_.get_token());
      return writer->Finish();
    };
    const absl::Status status =
        transport.Run(Idempotence::kNone, absl::InfiniteDuration(), attempt);

    const absl::MutexLock lock(mutex_);
    status_.Update(status);
    if (!status.ok()) stopped_.request_stop();
    // The server gives a reason with each error of its own.
    const bool is_unanswered = absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
    was_cut_off_ |= has_sent && is_unanswered && FaultsOf(status).empty();
    --open_stripes_;
  }

  const std::shared_ptr<Connection> connection_;
  const std::string tensor_id_;
  std::stop_source stopped_;    // No more chunks are sent.
  std::stop_source cancelled_;  // Nor is the answer awaited.

  mutable absl::Mutex mutex_;
  int open_stripes_ = 0;  // Guarded by mutex_ once they have begun.
  bool was_cut_off_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);

  std::vector<std::jthread> threads_;  // Last, because they use the rest.
};

}  // namespace

absl::Status WriteRegion(std::shared_ptr<Connection> connection, const std::string& tensor_id,
                         int64_t offset_bytes, const absl::Cord& bytes) {
  auto write = std::make_shared<RegionWrite>(std::move(connection), tensor_id);
  absl::Status status = write->Run(offset_bytes, bytes);
  if (write->may_still_land()) TrackAbandonedWrite(tensor_id, std::move(write));
  return status;
}

}  // namespace kernelwire::client
