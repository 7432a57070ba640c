#include "server/engine/scheduling/scheduler.h"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <ranges>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "graph/validate/fault.h"
#include "server/engine/scheduling/repack.h"

namespace kernelwire {
namespace {

// Copying this much takes about as long as waking a worker.
constexpr int64_t kMaxInPlaceCopyBytes = int64_t{256} << 10;
// Only a job that may take this long pauses the watchdog, or traffic would hide a slot that hangs.
constexpr Seconds kMinLongJobTime{1};
// The weight of the latest job in a running mean.
constexpr double kMeanWeight = 1.0 / 16;

void AddToMean(Seconds sample, Seconds& mean) { mean += (sample - mean) * kMeanWeight; }

}  // namespace

// Under overload every job would otherwise start just before its deadline and end just after it,
// and the device would be busy for nobody. A job with two thirds of its time left gets its try.
absl::Status CheckWorthRunning(const Caller& caller, Caller::Clock::time_point waiting_since,
                               Seconds run_time) {
  absl::Status given_up = caller.GivenUp();
  if (!given_up.ok() || caller.deadline == Caller::Clock::time_point::max()) return given_up;
  const Caller::Clock::time_point now = Caller::Clock::now();
  const Seconds waited = now - waiting_since;
  if (caller.deadline - now >= std::min(2 * waited, waited / 4 + 2 * run_time))
    return absl::OkStatus();
  return WithRetryAfter(Refuse(Reason::kOverloaded, "",
                               "the call waited for so long that it would miss its deadline"),
                        std::chrono::ceil<std::chrono::milliseconds>(std::min(waited, Seconds(1))));
}

absl::Status AsOutOfMemory(const absl::Status& status) {
  return Refuse(Reason::kOutOfMemory, "", std::string(status.message()));
}

bool Scheduler::Entry::ConflictsWith(const Entry& other) const {
  // Tenants share no memory that is written, so one's backlog costs another's calls little here.
  // The exception is a saved model's weights, when its first call has them repacked.
  const bool may_share = caller.tenant == other.caller.tenant || repacks || other.repacks;
  if ((!writes && !other.writes) || !may_share) return false;
  for (const Footprint* mine : demands.footprints) {
    for (const Footprint* theirs : other.demands.footprints) {
      if (mine->ConflictsWith(*theirs)) return true;
    }
  }
  return false;
}

void Scheduler::Submit(const Caller& caller, std::unique_ptr<Job> job, const Cost& cost,
                       StatusDone done) {
  Entry entry = {.job = std::move(job), .caller = caller, .done = std::move(done)};
  entry.demands = entry.job->demands();
  {
    const absl::MutexLock lock(mutex_);
    AddRepacksFor(entry);
    Add(std::move(entry), cost);
  }
  Dispatch();
}

void Scheduler::AddRepacksFor(Entry& entry) {
  std::vector<Repack> repacks;
  for (const Footprint* footprint : entry.demands.footprints) ArrangeFor(*footprint, repacks);
  if (repacks.empty()) return;
  // What `done` owns keeps the engine from being idle, and so must outlast these jobs too.
  const auto done = std::make_shared<StatusDone>(std::move(entry.done));
  entry.done = [done](absl::Status status) { (*done)(std::move(status)); };
  for (auto& [job, cost] : repacks) {
    Job::Demands demands = job->demands();
    Add({.job = std::move(job),
         .demands = std::move(demands),
         .caller = {.tenant = entry.caller.tenant},  // It never gives up.
         .done = [done](const absl::Status& /*status*/) {},
         .repacks = true},
        cost);
  }
}

void Scheduler::Add(Entry entry, const Cost& cost) {
  entry.estimate = cost.TimeOn(device_);
  entry.longest = cost.LongestTimeOn(device_);
  entry.writes = std::ranges::any_of(entry.demands.footprints, &Footprint::has_writes);
  entry.submitted = Clock::now();
  writers_ += entry.writes ? 1 : 0;
  ++queued_;
  const auto added = entries_.insert(entries_.end(), std::move(entry));
  Order(added, added);
}

void Scheduler::DropCancelled() {
  std::vector<Handle> cancelled;
  {
    const absl::MutexLock lock(mutex_);
    ready_.EraseIf([&cancelled](Handle entry) {
      if (entry->caller.GivenUp().ok()) return false;
      cancelled.push_back(entry);
      return true;
    });
    queued_ -= std::ssize(cancelled);
    for (Entry& entry : entries_) {
      if (entry.slot != nullptr && !entry.caller.GivenUp().ok()) entry.stop.request_stop();
    }
  }
  for (const Handle entry : cancelled) Retire(entry, entry->caller.GivenUp());
}

void Scheduler::CheckProgress(Clock::time_point now, Seconds timeout) {
  const absl::MutexLock lock(mutex_);
  Clock::time_point oldest = now;
  for (const Entry& entry : entries_) {
    if (entry.slot == nullptr || entry.slot->stream->can_stop()) continue;
    oldest = std::min(oldest, entry.dispatched);
    if (entry.longest >= kMinLongJobTime && now - entry.dispatched < entry.longest)
      last_long_job_ = now;
  }
  if (now - std::max(oldest, last_long_job_) > timeout) {
    LoseDevice(absl::StrFormat("a call has not finished in %.0f s; --watchdog_seconds is %g",
                               Seconds(now - oldest).count(), timeout.count()));
  }
}

void Scheduler::AbandonJobs() {
  std::vector<std::pair<std::shared_ptr<StatusDone>, absl::Status>> answers;
  {
    const absl::MutexLock lock(mutex_);
    if (health_.ok()) return;
    for (Entry& entry : entries_) {
      if (std::exchange(entry.is_answered, true)) continue;
      // What `done` owns must last as long as the job, which may refer to it.
      auto done = std::make_shared<StatusDone>(std::move(entry.done));
      entry.done = [done](const absl::Status& /*status*/) {};
      answers.emplace_back(std::move(done), entry.slot ? MarkRunBegan(health_) : health_);
    }
  }
  for (auto& [done, status] : answers) (*done)(std::move(status));
}

absl::Status Scheduler::health() const {
  const absl::MutexLock lock(mutex_);
  return health_;
}

int64_t Scheduler::queued() const {
  const absl::MutexLock lock(mutex_);
  return queued_;
}

Seconds Scheduler::latency() const {
  const absl::MutexLock lock(mutex_);
  return mean_latency_;
}

// A job waits for one other at a time, and looks further ahead when that one retires. So it is
// compared with each earlier job at most once, and a chain of n writers has n edges, not n^2.
void Scheduler::Order(Handle entry, Handle position) {
  const bool may_follow = entry->demands.is_pipelined && leaders_ < max_leaders_;
  while (writers_ > 0 && position != entries_.begin()) {
    if ((--position)->leads && may_follow) continue;
    if (position->ConflictsWith(*entry)) return position->waiters.push_back(entry);
  }
  ready_.Push(entry->caller.tenant, entry->estimate, entry);
}

// One thread dispatches at a time, so jobs that fail at once make a loop and not a recursion.
void Scheduler::Dispatch() {
  const absl::MutexLock lock(mutex_);
  if (std::exchange(dispatching_, true)) return;
  while (Slot* slot = ready_.CanPop() ? pool_.TryAcquire() : nullptr) {
    const auto [entry, grant] = ready_.Pop();
    --queued_;
    entry->slot = slot;
    entry->grant = grant;
    entry->dispatched = Clock::now();
    absl::Status refusal =
        health_.ok() ? CheckWorthRunning(entry->caller, entry->submitted, MeanRunTime(*entry))
                     : health_;
    mutex_.unlock();
    refusal.ok() ? Begin(entry) : Retire(entry, std::move(refusal));
    mutex_.lock();
  }
  dispatching_ = false;
}

void Scheduler::LoseDevice(std::string_view why) {
  health_.Update(Refuse(Reason::kDeviceLost, "", absl::StrCat("the device failed: ", why)));
}

void Scheduler::Begin(Handle entry) {
  const auto launch = [this, entry] {
    absl::Status status = MayRun(*entry);
    status.ok() ? Launch(entry) : Retire(entry, std::move(status));
  };
  if (!pool_.GrowFromReserve(*entry->slot, entry->demands.buffers)) {
    auto grown = [this, entry, launch](const absl::Status& status) {
      if (status.ok()) return workers_.Post(launch);
      Retire(entry, absl::IsCancelled(status) ? entry->caller.GivenUp() : AsOutOfMemory(status));
    };
    return pool_.Grow(*entry->slot, entry->demands.buffers, entry->stop.get_token(), grown);
  }
  const bool is_quick = entry->demands.stage_bytes <= kMaxInPlaceCopyBytes &&
                        entry->job->EnqueuesQuickly(*entry->slot);
  is_quick ? Launch(entry) : workers_.Post(launch);
}

void Scheduler::Launch(Handle entry) {
  absl::Status status = entry->job->Stage(entry->slot->staging.data());
  if (status.ok()) status = MayRun(*entry);
  if (!status.ok()) return Retire(entry, std::move(status));
  entry->ran = true;
  Stream& stream = *entry->slot->stream;
  const bool is_pipelined = entry->demands.is_pipelined && stream.can_follow();
  stream.set_stop_token(entry->stop.get_token());
  stream.set_urgent(entry->grant.is_urgent());
  stream.Start(
      [this, entry, is_pipelined] {
        return is_pipelined ? EnqueueInPipeline(entry) : entry->job->Enqueue(*entry->slot);
      },
      [this, entry](absl::Status ran) { Finish(entry, std::move(ran)); });
  if (is_pipelined) Dispatch();
}

absl::Status Scheduler::EnqueueInPipeline(Handle entry) {
  Stream& stream = *entry->slot->stream;
  std::vector<const Stream*> leaders;
  {
    const absl::MutexLock lock(mutex_);
    for (const Entry& earlier : std::ranges::subrange(entries_.begin(), entry)) {
      if (earlier.leads && earlier.ConflictsWith(*entry)) {
        leaders.push_back(earlier.slot->stream.get());
      }
    }
  }
  for (const Stream* leader : leaders) ABSL_RETURN_IF_ERROR(stream.Follow(*leader));
  ABSL_RETURN_IF_ERROR(entry->job->Enqueue(*entry->slot));
  ABSL_RETURN_IF_ERROR(stream.Lead());

  const absl::MutexLock lock(mutex_);
  entry->leads = true;
  ++leaders_;
  for (const Handle waiter : std::exchange(entry->waiters, {})) Order(waiter, std::next(entry));
  return absl::OkStatus();
}

void Scheduler::Finish(Handle entry, absl::Status status) {
  if (absl::IsUnavailable(status)) {
    const absl::MutexLock lock(mutex_);
    LoseDevice(status.message());
    status = health_;
  }
  if (absl::IsCancelled(status) && entry->stop.stop_requested()) status = entry->caller.GivenUp();
  if (!status.ok()) return Retire(entry, MarkRunBegan(std::move(status)));

  const auto collect = [this, entry] {
    absl::Status collected = entry->job->Collect(entry->slot->staging.data());
    Retire(entry, collected.ok() ? collected : MarkRunBegan(collected));
  };
  entry->demands.collect_bytes <= kMaxInPlaceCopyBytes ? collect() : workers_.Post(collect);
}

void Scheduler::Retire(Handle entry, absl::Status status) {
  if (entry->slot != nullptr) pool_.Release(*entry->slot);
  StatusDone done;
  {
    Entries retired;  // Outlives the lock: destroying a job can be slow.
    const absl::MutexLock lock(mutex_);
    done = std::move(entry->done);
    if (entry->slot != nullptr) ready_.End(entry->grant, entry->ran);
    if (entry->ran) {
      if (!entry->caller.GivenUp().ok()) ready_.PenalizeWaste(entry->grant);
      const Clock::time_point now = Clock::now();
      last_end_ = now;
      AddToMean(now - entry->submitted, mean_latency_);
      AddToMean(now - entry->dispatched, MeanRunTime(*entry));
    }
    leaders_ -= entry->leads ? 1 : 0;
    for (const Handle waiter : entry->waiters) Order(waiter, entry);
    writers_ -= entry->writes ? 1 : 0;
    retired.splice(retired.end(), entries_, entry);
  }
  Dispatch();
  done(std::move(status));
}

absl::Status Scheduler::MayRun(const Entry& entry) const {
  ABSL_RETURN_IF_ERROR(entry.caller.GivenUp());
  return health();
}

}  // namespace kernelwire
