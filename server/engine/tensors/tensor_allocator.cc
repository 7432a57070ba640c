#include "server/engine/tensors/tensor_allocator.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "graph/validate/fault.h"
#include "server/engine/scheduling/scheduler.h"

namespace kernelwire {
namespace {

Quota::Bound BoundOf(const Limits& limits, Limit limit, Reason reason) {
  return {limits.*limit, reason, limits.Describe(limit)};
}

}  // namespace

// A tensor with its shares of the quotas.
struct TensorAllocator::Reservation {
  Reservation(TensorAllocator& allocator, Quota::Share count, Quota::Share bytes)
      : allocator(allocator), count(std::move(count)), bytes(std::move(bytes)) {}
  ~Reservation() {
    tensor.buffer = {};
    count = {};
    bytes = {};
    allocator.Settle(&tensor);
  }

  TensorAllocator& allocator;
  Quota::Share count;
  Quota::Share bytes;
  ResidentTensor tensor;
};

TensorAllocator::TensorAllocator(StreamPool& pool, TaskQueue& workers, const Limits& limits)
    : pool_(pool),
      workers_(workers),
      max_tensor_bytes_(std::min({limits.max_resident_bytes, limits.max_tenant_resident_bytes,
                                  pool.memory().max_resident_bytes()})),
      count_("resident tensors", limits, &Limits::max_resident_tensors),
      bytes_("resident bytes", BoundOf(limits, &Limits::max_resident_bytes, Reason::kOutOfMemory),
             BoundOf(limits, &Limits::max_tenant_resident_bytes, Reason::kLimitExceeded)) {}

void TensorAllocator::Allocate(const Caller& caller, ResidentTensor described, Done<Tensor> done) {
  auto request = std::make_unique<Request>(
      Request{.caller = caller, .described = std::move(described), .done = std::move(done)});
  {
    const absl::MutexLock lock(mutex_);
    request->arrival = now_;
  }
  Try(std::move(request));
}

void TensorAllocator::MarkOwned(const ResidentTensor& tensor) { Settle(&tensor); }

void TensorAllocator::MarkUnowned(const ResidentTensor& tensor) {
  const absl::MutexLock lock(mutex_);
  unowned_since_[&tensor] = ++now_;
  unowned_times_.insert(unowned_times_.end(), now_);
}

void TensorAllocator::RetryWaiting(const absl::Status& health) {
  const absl::MutexLock lock(mutex_);
  ++changes_;
  for (std::unique_ptr<Request>& request : std::exchange(waiting_, {})) {
    workers_.Post([this, health, request = std::move(request)]() mutable {
      health.ok() ? Try(std::move(request)) : request->done(health);
    });
  }
}

void TensorAllocator::Try(std::unique_ptr<Request> request) {
  if (absl::Status given_up = request->caller.GivenUp(); !given_up.ok()) {
    return request->done(std::move(given_up));
  }
  const int64_t size_bytes = request->described.size_bytes();
  {
    const absl::MutexLock lock(mutex_);
    request->may_wait = size_bytes <= max_tensor_bytes_ && !unowned_times_.empty() &&
                        *unowned_times_.begin() <= request->arrival;
    request->changes = changes_;
  }
  absl::StatusOr<std::shared_ptr<Reservation>> reserved = Reserve(*request);
  if (!reserved.ok()) return WaitOrRefuse(std::move(request), reserved.status());

  std::stop_token cancelled = request->caller.cancelled;
  auto allocated = [this, reservation = *std::move(reserved),
                    request = std::move(request)](absl::StatusOr<Buffer> buffer) mutable {
    ResidentTensor* const tensor = &reservation->tensor;
    if (!buffer.ok()) {
      Forget(tensor);  // Without a retry, or two requests would keep waking each other.
      reservation = nullptr;
      if (absl::IsCancelled(buffer.status())) return request->done(request->caller.GivenUp());
      return WaitOrRefuse(std::move(request), AsOutOfMemory(buffer.status()));
    }
    *tensor = std::move(request->described);
    tensor->buffer = *std::move(buffer);
    request->done(Tensor(std::move(reservation), tensor));
  };
  pool_.Allocate(size_bytes, std::move(cancelled), std::move(allocated));
}

absl::StatusOr<std::shared_ptr<TensorAllocator::Reservation>> TensorAllocator::Reserve(
    const Request& request) {
  const std::string& tenant = request.caller.tenant;
  ABSL_ASSIGN_OR_RETURN(Quota::Share bytes, bytes_.Take(tenant, request.described.size_bytes()));
  ABSL_ASSIGN_OR_RETURN(Quota::Share count, count_.Take(tenant, 1));
  auto reservation = std::make_shared<Reservation>(*this, std::move(count), std::move(bytes));
  MarkUnowned(reservation->tensor);
  return reservation;
}

void TensorAllocator::WaitOrRefuse(std::unique_ptr<Request> request, absl::Status refusal) {
  if (!request->may_wait) return request->done(std::move(refusal));
  const absl::MutexLock lock(mutex_);
  if (request->changes == changes_) return waiting_.push_back(std::move(request));
  workers_.Post([this, request = std::move(request)]() mutable { Try(std::move(request)); });
}

bool TensorAllocator::Forget(const ResidentTensor* tensor) {
  const absl::MutexLock lock(mutex_);
  const auto entry = unowned_since_.extract(tensor);
  return entry && unowned_times_.erase(entry.mapped()) > 0;
}

void TensorAllocator::Settle(const ResidentTensor* tensor) {
  if (Forget(tensor)) RetryWaiting();
}

}  // namespace kernelwire
