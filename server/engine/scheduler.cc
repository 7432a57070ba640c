#include "server/engine/scheduler.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "graph/fault.h"

namespace kernelwire {
namespace {

// Copying this much takes about as long as waking a worker.
constexpr int64_t kMaxInPlaceCopyBytes = int64_t{256} << 10;
// A launch blocks while its stream's queue, which holds about a thousand, is full.
constexpr int64_t kMaxInPlaceLaunches = 256;

}  // namespace

absl::Status AsOutOfMemory(const absl::Status& status) {
  return Refuse(Reason::kOutOfMemory, "", std::string(status.message()));
}

bool Scheduler::Entry::ConflictsWith(const Entry& other) const {
  if (!writes && !other.writes) return false;
  for (const Footprint* mine : demands.footprints) {
    for (const Footprint* theirs : other.demands.footprints) {
      if (mine->ConflictsWith(*theirs)) return true;
    }
  }
  return false;
}

void Scheduler::Submit(std::unique_ptr<Job> job, std::stop_token cancelled, StatusDone done) {
  Job::Demands demands = job->demands();
  const bool writes = std::ranges::any_of(demands.footprints, &Footprint::has_writes);
  {
    const absl::MutexLock lock(mutex_);
    const auto entry = entries_.insert(entries_.end(), {.job = std::move(job),
                                                        .demands = std::move(demands),
                                                        .cancelled = std::move(cancelled),
                                                        .done = std::move(done),
                                                        .writes = writes});
    writers_ += writes ? 1 : 0;
    ++queued_;
    Order(entry, entry);
  }
  Dispatch();
}

absl::Status Scheduler::health() const {
  const absl::MutexLock lock(mutex_);
  return health_;
}

int64_t Scheduler::queued() const {
  const absl::MutexLock lock(mutex_);
  return queued_;
}

// A job waits for one other at a time, and looks further ahead when that one retires. So it is
// compared with each earlier job at most once, and a chain of n writers has n edges, not n^2.
void Scheduler::Order(Handle entry, Handle position) {
  while (writers_ > 0 && position != entries_.begin()) {
    if ((--position)->ConflictsWith(*entry)) return position->waiters.push_back(entry);
  }
  ready_.push_back(entry);
}

// One thread dispatches at a time, so jobs that fail at once make a loop and not a recursion.
void Scheduler::Dispatch() {
  const absl::MutexLock lock(mutex_);
  if (std::exchange(dispatching_, true)) return;
  while (Slot* slot = ready_.empty() ? nullptr : pool_.TryAcquire()) {
    const Handle entry = ready_.front();
    ready_.pop_front();
    --queued_;
    entry->slot = slot;
    mutex_.unlock();
    Begin(entry);
    mutex_.lock();
  }
  dispatching_ = false;
}

void Scheduler::Begin(Handle entry) {
  if (entry->demands.stage_bytes <= kMaxInPlaceCopyBytes &&
      entry->demands.launches <= kMaxInPlaceLaunches &&
      pool_.GrowFromReserve(*entry->slot, entry->demands.buffers)) {
    return Launch(entry);
  }
  workers_.Post([this, entry] {
    if (absl::Status status = MayRun(*entry); !status.ok()) return Retire(entry, status);
    const absl::Status grown = pool_.Grow(*entry->slot, entry->demands.buffers);
    grown.ok() ? Launch(entry) : Retire(entry, AsOutOfMemory(grown));
  });
}

void Scheduler::Launch(Handle entry) {
  absl::Status status = entry->job->Stage(entry->slot->staging.data());
  if (status.ok()) status = MayRun(*entry);
  if (!status.ok()) return Retire(entry, std::move(status));
  entry->slot->lane->Start([entry] { return entry->job->Enqueue(*entry->slot); },
                           [this, entry](absl::Status ran) { Finish(entry, std::move(ran)); });
}

void Scheduler::Finish(Handle entry, absl::Status status) {
  if (absl::IsUnavailable(status)) {
    status = Refuse(Reason::kDeviceLost, "", absl::StrCat("the device failed: ", status.message()));
    const absl::MutexLock lock(mutex_);
    health_.Update(status);
  }
  if (!status.ok()) return Retire(entry, MarkRunBegan(std::move(status)));

  const auto collect = [this, entry] {
    absl::Status collected = entry->job->Collect(entry->slot->staging.data());
    Retire(entry, collected.ok() ? collected : MarkRunBegan(collected));
  };
  entry->demands.collect_bytes <= kMaxInPlaceCopyBytes ? collect() : workers_.Post(collect);
}

void Scheduler::Retire(Handle entry, absl::Status status) {
  pool_.Release(*entry->slot);
  StatusDone done = std::move(entry->done);
  {
    Entries retired;  // Outlives the lock: destroying a job can be slow.
    const absl::MutexLock lock(mutex_);
    for (const Handle waiter : entry->waiters) Order(waiter, entry);
    writers_ -= entry->writes ? 1 : 0;
    retired.splice(retired.end(), entries_, entry);
  }
  Dispatch();
  done(std::move(status));
}

absl::Status Scheduler::MayRun(const Entry& entry) const {
  return entry.cancelled.stop_requested() ? Cancelled() : health();
}

}  // namespace kernelwire
