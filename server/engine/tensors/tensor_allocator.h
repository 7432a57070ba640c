#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/device/resident_tensor.h"
#include "server/device/stream_pool.h"
#include "server/device/task_queue.h"
#include "server/engine/admission/limits.h"
#include "server/engine/admission/quota.h"
#include "server/engine/caller.h"

namespace kernelwire {

// Gives resident tensors their memory, within the limits on them. Thread-safe, and never blocks. It
// must outlive its tensors.
//
// A tensor is unowned before a lease takes it, and again from its release until the last call that
// uses it ends. A request that finds no room waits for those that were unowned when it came.
class TensorAllocator {
 public:
  using Tensor = std::shared_ptr<const ResidentTensor>;

  TensorAllocator(StreamPool& pool, TaskQueue& workers, const Limits& limits);

  // `described` lacks only its buffer. The result is unowned, and may hold anything.
  void Allocate(const Caller& caller, ResidentTensor described, Done<Tensor> done);
  void MarkOwned(const ResidentTensor& tensor);
  void MarkUnowned(const ResidentTensor& tensor);

  // Lets the waiting requests try again, and so ends those whose callers have given up. If `health`
  // is an error, all end with that.
  void RetryWaiting(const absl::Status& health = absl::OkStatus());

  const Quota& bytes() const { return bytes_; }

 private:
  struct Request {
    Caller caller;
    ResidentTensor described;
    Done<Tensor> done;
    int64_t arrival = 0;
    // As things stood before its latest try.
    bool may_wait = false;
    int64_t changes = 0;
  };
  struct Reservation;

  void Try(std::unique_ptr<Request> request);
  absl::StatusOr<std::shared_ptr<Reservation>> Reserve(const Request& request);
  void WaitOrRefuse(std::unique_ptr<Request> request, absl::Status refusal);
  // Whether it was unowned.
  bool Forget(const ResidentTensor* tensor);
  // For a tensor that has been freed or has got an owner: nobody needs to wait for it any more.
  void Settle(const ResidentTensor* tensor);

  StreamPool& pool_;
  TaskQueue& workers_;
  const int64_t max_tensor_bytes_;
  Quota count_;
  Quota bytes_;

  absl::Mutex mutex_;
  // A logical clock, which ticks whenever a tensor becomes unowned.
  int64_t now_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<const ResidentTensor*, int64_t> unowned_since_ ABSL_GUARDED_BY(mutex_);
  std::set<int64_t> unowned_times_ ABSL_GUARDED_BY(mutex_);
  int64_t changes_ ABSL_GUARDED_BY(mutex_) = 0;  // How often the waiting requests were let go.
  std::vector<std::unique_ptr<Request>> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelwire
