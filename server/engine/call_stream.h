#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernelwire/v1/service.pb.h"
#include "server/engine/caller.h"
#include "server/engine/engine.h"
#include "server/engine/plans/pinned_plans.h"

namespace kernelwire {

// Calls that take effect, and are answered, in the order they were submitted. Those that do not
// conflict still overlap on the device. Each is admitted like any other, so this stands in front of
// the engine. Thread-safe, and must be owned by a shared_ptr.
class CallStream : public std::enable_shared_from_this<CallStream> {
 public:
  // No call starts while the replies of those that have, and are not Sent, come to this much.
  static constexpr int64_t kMaxUnsentBytes = int64_t{64} << 20;

  CallStream(Engine& engine, Caller caller) : engine_(engine), caller_(std::move(caller)) {}

  // Each `done` has returned before the next one runs. The caller bounds how many it leaves open.
  // A request that is an error is answered with it, in its place.
  void Submit(absl::StatusOr<v1::ExecuteStreamRequest> request, Done<v1::ExecuteResponse> done);
  // Says that the oldest answer for which this was not said yet no longer takes up memory.
  void Sent();

 private:
  struct Entry {
    absl::StatusOr<v1::ExecuteStreamRequest> request;
    Done<v1::ExecuteResponse> done;
    std::optional<absl::StatusOr<v1::ExecuteResponse>> result;
    Quota::Share waiting_bytes;
  };

  // Answers and starts whatever can be. These release the mutex around their calls.
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool AnswerNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool StartNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Counts a call that cannot start yet among the bytes in flight, or else makes it a refusal.
  void ChargeForWaiting(Entry& entry);

  Engine& engine_;
  const Caller caller_;
  PinnedPlans pins_;  // Lent to the one call that is being ordered.

  absl::Mutex mutex_;
  std::deque<Entry> entries_ ABSL_GUARDED_BY(mutex_);   // Not answered yet.
  size_t started_ ABSL_GUARDED_BY(mutex_) = 0;          // How many of those the engine has seen.
  std::deque<int64_t> unsent_ ABSL_GUARDED_BY(mutex_);  // The size of each started call's reply.
  int64_t unsent_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool ordering_ ABSL_GUARDED_BY(mutex_) = false;
  bool advancing_ ABSL_GUARDED_BY(mutex_) = false;
  bool last_answer_failed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kernelwire
