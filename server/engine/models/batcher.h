#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/node_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"
#include "kernelwire/v1/service.pb.h"
#include "server/device/task_queue.h"
#include "server/engine/caller.h"
#include "server/engine/execution/histogram.h"
#include "server/engine/models/batch_layout.h"
#include "server/plan/cost.h"

namespace kernelwire {

// Runs the waiting calls of one model as few launches. Thread-safe, and never blocks. Its launches
// keep it alive.
//
// There is no timer. A tenant has only so many launches under way, and a call waits just while they
// all are; those that have gathered by the time one ends make the next. Tenants never share a
// launch, so that the scheduler's fair queueing holds for batches too.
class Batcher : public std::enable_shared_from_this<Batcher> {
 public:
  using Time = Caller::Clock::time_point;
  using Answer = Done<v1::ExecuteResponse>;

  // A valid call that has been admitted.
  struct Call {
    Caller caller;
    Time admitted;
    BatchLayout::Member member;
    // Runs it just as it came. Until then it keeps the member's request alive.
    absl::AnyInvocable<void(Answer)> run_alone;
    Answer done;
  };
  // Runs a merged call, on the strength of its members' admission. Replies have timings.
  using Run = absl::AnyInvocable<void(const Caller&, Time admitted, v1::ExecuteRequest, Answer)>;

  // `workers` merge the batches that are large. A launch counts as one call that waited, the
  // oldest, so the others are added to `waits`.
  Batcher(BatchLayout layout, int64_t max_launches, TaskQueue& workers, Histogram& waits, Run run)
      : layout_(std::move(layout)),
        max_launches_(max_launches),
        workers_(workers),
        waits_(waits),
        run_(std::move(run)) {}

  const BatchLayout& layout() const { return layout_; }

  void Submit(Call call);
  // Ends the waiting calls whose callers have given up, without waiting for a launch, and cancels
  // the merged calls that none of their members waits for.
  void DropCancelled();
  // The calls that are not part of a launch yet.
  int64_t waiting() const;

 private:
  using Calls = std::list<Call>;
  using Refusals = std::vector<std::pair<Call, absl::Status>>;
  struct MergedCall {
    Calls members;
    std::stop_source cancel;
  };
  // One tenant's.
  struct Queue {
    Calls waiting;
    std::list<MergedCall> running;
    int64_t launches = 0;
    Seconds last_run_time{0};
    bool dispatching = false;
  };

  void Dispatch(Queue& queue);
  // The oldest call and those that suit it, oldest first. Those on the way that are not worth
  // running go to `refusals`.
  Calls TakeBatch(Queue& queue, Refusals& refusals) const;

  // Each of these carries on one of the queue's launches.
  void Launch(Queue& queue, Calls calls);
  void Finish(Queue& queue, Calls calls, const BatchLayout::Batch& batch,
              const v1::ExecuteResponse& reply);
  void Bisect(Queue& queue, Calls calls);
  void EndLaunch(Queue& queue, const v1::Timings& timings);

  const BatchLayout layout_;
  const int64_t max_launches_;
  TaskQueue& workers_;
  Histogram& waits_;
  Run run_;

  mutable absl::Mutex mutex_;  // Guards the queues' contents too.
  absl::node_hash_map<std::string, Queue> queues_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelwire
