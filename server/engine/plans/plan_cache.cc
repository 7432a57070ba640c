#include "server/engine/plans/plan_cache.h"

#include <cstdint>
#include <iterator>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "server/plan/plan.h"

namespace kernelwire {

PlanCache::PlanCache(Limits limits) : limits_(limits) {}

std::shared_ptr<const Plan> PlanCache::Find(std::string_view key) {
  Entries evicted;
  const absl::MutexLock lock(mutex_);
  return FindLocked(key, evicted);
}

absl::StatusOr<std::shared_ptr<const Plan>> PlanCache::GetOrCompile(std::string_view key,
                                                                    CompileFn compile) {
  Entries evicted;
  const auto mine = std::make_shared<Compilation>();
  {
    const absl::MutexLock lock(mutex_);
    while (true) {
      if (std::shared_ptr<const Plan> plan = FindLocked(key, evicted)) return plan;
      const std::shared_ptr<Compilation> running = compiling_.try_emplace(key, mine).first->second;
      if (running == mine) break;
      mutex_.Await(absl::Condition(&running->done));
      if (running->plan != nullptr) {
        ++stats_.hits;
        return running->plan;
      }
    }
    ++stats_.misses;
  }

  absl::StatusOr<std::shared_ptr<const Plan>> plan = compile();

  const absl::MutexLock lock(mutex_);
  compiling_.erase(key);
  mine->done = true;
  if (plan.ok()) {
    mine->plan = *plan;
    entries_.push_front({.key = std::string(key), .plan = *plan});
    index_.emplace(entries_.front().key, entries_.begin());
    ++stats_.plans;
    MarkUsed(entries_.begin(), evicted);
  }
  return plan;
}

PlanCache::Stats PlanCache::stats() const {
  const absl::MutexLock lock(mutex_);
  return stats_;
}

std::shared_ptr<const Plan> PlanCache::FindLocked(std::string_view key, Entries& evicted) {
  const auto found = index_.find(key);
  if (found == index_.end()) return nullptr;
  ++stats_.hits;
  std::shared_ptr<const Plan> plan = found->second->plan;
  MarkUsed(found->second, evicted);
  return plan;
}

void PlanCache::MarkUsed(Entries::iterator entry, Entries& evicted) {
  entries_.splice(entries_.begin(), entries_, entry);
  const int64_t size_bytes = entry->plan->size_bytes();
  stats_.size_bytes += size_bytes - std::exchange(entry->size_bytes, size_bytes);

  if (size_bytes > limits_.max_bytes) Evict(entry, evicted);
  while (!entries_.empty() &&
         (stats_.plans > limits_.max_plans || stats_.size_bytes > limits_.max_bytes)) {
    Evict(std::prev(entries_.end()), evicted);
  }
}

void PlanCache::Evict(Entries::iterator entry, Entries& evicted) {
  --stats_.plans;
  stats_.size_bytes -= entry->size_bytes;
  ++stats_.evictions;
  index_.erase(entry->key);
  evicted.splice(evicted.end(), entries_, entry);
}

}  // namespace kernelwire
