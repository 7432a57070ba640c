#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <stop_token>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/device/stream_pool.h"
#include "server/device/task_queue.h"
#include "server/engine/caller.h"
#include "server/engine/job.h"

namespace kernelwire {

// Runs jobs on the pool's slots. Two jobs that touch the same resident byte, unless both only read
// it, run in the order they were submitted; all others may overlap. Thread-safe, and never blocks.
class Scheduler {
 public:
  // `workers` take the large copies, the long runs of launches and the waits for memory.
  Scheduler(StreamPool& pool, TaskQueue& workers) : pool_(pool), workers_(workers) {}

  // By the time `done` runs, the job is destroyed and its slot is free.
  void Submit(std::unique_ptr<Job> job, std::stop_token cancelled, StatusDone done);

  // OK until the device is lost. From then on every job fails with this.
  absl::Status health() const;
  // The jobs that have no slot yet.
  int64_t queued() const;

 private:
  struct Entry;
  using Entries = std::list<Entry>;
  using Handle = Entries::iterator;
  struct Entry {
    bool ConflictsWith(const Entry& other) const;

    std::unique_ptr<Job> job;
    Job::Demands demands;
    std::stop_token cancelled;
    StatusDone done;
    bool writes = false;
    std::vector<Handle> waiters;
    Slot* slot = nullptr;
  };

  // Makes `entry` wait for the last conflicting job ahead of `position`, or else ready.
  void Order(Handle entry, Handle position) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Dispatch();

  // The life of a job that has a slot.
  void Begin(Handle entry);
  void Launch(Handle entry);
  void Finish(Handle entry, absl::Status status);
  void Retire(Handle entry, absl::Status status);

  absl::Status MayRun(const Entry& entry) const;

  StreamPool& pool_;
  TaskQueue& workers_;

  mutable absl::Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);  // Every unfinished job, in order of submission.
  std::deque<Handle> ready_ ABSL_GUARDED_BY(mutex_);
  int64_t writers_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t queued_ ABSL_GUARDED_BY(mutex_) = 0;
  bool dispatching_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
};

// A failure to allocate, as the refusal that clients see.
absl::Status AsOutOfMemory(const absl::Status& status);

}  // namespace kernelwire
