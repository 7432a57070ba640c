#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <stop_token>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/device/stream_pool.h"
#include "server/device/task_queue.h"
#include "server/engine/admission/limits.h"
#include "server/engine/caller.h"
#include "server/engine/scheduling/fair_queue.h"
#include "server/engine/scheduling/job.h"
#include "server/plan/cost.h"

namespace kernelwire {

// Runs jobs on the pool's slots. Two jobs that touch the same resident byte, unless both only read
// it, run in the order they were submitted; all others go through a FairQueue, and may overlap.
// Thread-safe, and never blocks.
class Scheduler {
 public:
  using Clock = Caller::Clock;

  // `workers` take the large copies and the long runs of launches.
  Scheduler(StreamPool& pool, TaskQueue& workers, DeviceKind device, const Limits& limits)
      : pool_(pool),
        workers_(workers),
        device_(device),
        max_leaders_(pool.stats().slots / 2),
        ready_(pool.stats().slots, limits) {}

  // By the time `done` runs, the job is destroyed and its slot is free, unless the device is lost.
  void Submit(const Caller& caller, std::unique_ptr<Job> job, const Cost& cost, StatusDone done);

  // Ends the queued jobs whose callers have given up, without waiting for a slot, and stops the
  // others: those that wait for memory, and running ones where the device can.
  void DropCancelled();
  // Declares the device lost if a job has run for `timeout`. A costly job may run long, and may
  // hold up the others, so time does not count while any is within the longest that its
  // cost could take. Call it several times per `timeout`.
  void CheckProgress(Clock::time_point now, Seconds timeout);
  // Once the device is lost, answers every job, although the device may never let go of some.
  void AbandonJobs();

  // OK until the device is lost. From then on every job fails with this.
  absl::Status health() const;
  // The jobs that have no slot yet.
  int64_t queued() const;
  // From submission to the end, averaged over recent jobs.
  Seconds latency() const;
  // When a job that had run last ended. It takes no lock.
  Clock::time_point last_end() const { return last_end_; }

 private:
  struct Entry;
  using Entries = std::list<Entry>;
  using Handle = Entries::iterator;
  struct Entry {
    bool ConflictsWith(const Entry& other) const;
    bool is_long() const { return estimate >= FairQueue<Handle>::kLongWork; }

    std::unique_ptr<Job> job;
    Job::Demands demands;
    Caller caller;
    Seconds estimate;
    Seconds longest;
    StatusDone done;
    bool is_answered = false;  // Ahead of its end, by AbandonJobs.
    bool writes = false;
    bool repacks = false;
    std::vector<Handle> waiters;
    Clock::time_point submitted;

    // From when it leaves the queue for a slot.
    Slot* slot = nullptr;
    FairQueue<Handle>::Grant grant;
    Clock::time_point dispatched;
    std::stop_source stop;
    bool ran = false;
    bool leads = false;  // It is pipelined and all launched, so that others can follow it.
  };

  // Adds the jobs that bring weights into the order in which `entry` reads them.
  void AddRepacksFor(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Add(Entry entry, const Cost& cost) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Makes `entry` wait for the last conflicting job ahead of `position` that it cannot follow, or
  // else ready.
  void Order(Handle entry, Handle position) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Dispatch();
  // Of recent jobs like this one.
  Seconds& MeanRunTime(const Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return entry.is_long() ? mean_long_run_ : mean_short_run_;
  }
  void LoseDevice(std::string_view why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // The life of a job that has a slot.
  void Begin(Handle entry);
  void Launch(Handle entry);
  absl::Status EnqueueInPipeline(Handle entry);
  void Finish(Handle entry, absl::Status status);
  void Retire(Handle entry, absl::Status status);

  absl::Status MayRun(const Entry& entry) const;

  StreamPool& pool_;
  TaskQueue& workers_;
  const DeviceKind device_;
  const int64_t max_leaders_;  // Jobs that only wait must leave slots for other callers.
  std::atomic<Clock::time_point> last_end_{};

  mutable absl::Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);  // Every unfinished job, in order of submission.
  FairQueue<Handle> ready_ ABSL_GUARDED_BY(mutex_);
  int64_t writers_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t leaders_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t queued_ ABSL_GUARDED_BY(mutex_) = 0;
  bool dispatching_ ABSL_GUARDED_BY(mutex_) = false;
  Seconds mean_latency_ ABSL_GUARDED_BY(mutex_){};
  Seconds mean_short_run_ ABSL_GUARDED_BY(mutex_){};
  Seconds mean_long_run_ ABSL_GUARDED_BY(mutex_){};
  Clock::time_point last_long_job_ ABSL_GUARDED_BY(mutex_);  // See CheckProgress.
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
};

// Refuses a call whose caller has given up, or whose answer would probably come too late.
absl::Status CheckWorthRunning(const Caller& caller, Caller::Clock::time_point waiting_since,
                               Seconds run_time);

// A failure to allocate, as the refusal that clients see.
absl::Status AsOutOfMemory(const absl::Status& status);

}  // namespace kernelwire
