#include "server/engine/plans/plan_cache.h"

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "server/plan/plan.h"

namespace kernelwire {

PlanCache::PlanCache(Limits limits) : limits_(limits) {}

std::shared_ptr<const Plan> PlanCache::Find(std::string_view key) {
  Evicted evicted;
  const absl::MutexLock lock(mutex_);
  return FindLocked(key, evicted);
}

absl::StatusOr<std::shared_ptr<const Plan>> PlanCache::GetOrCompile(std::string_view key,
                                                                    CompileFn compile) {
  Evicted evicted;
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
    plans_.Insert(key, *plan);
    EnforceLimits(key, **plan, evicted);
  }
  return plan;
}

PlanCache::Stats PlanCache::stats() const {
  const absl::MutexLock lock(mutex_);
  Stats stats = stats_;
  stats.plans = plans_.size();
  stats.size_bytes = plans_.weight();
  return stats;
}

std::shared_ptr<const Plan> PlanCache::FindLocked(std::string_view key, Evicted& evicted) {
  const std::shared_ptr<const Plan>* found = plans_.Find(key);
  if (found == nullptr) return nullptr;
  ++stats_.hits;
  std::shared_ptr<const Plan> plan = *found;
  EnforceLimits(key, *plan, evicted);
  return plan;
}

void PlanCache::EnforceLimits(std::string_view newest_key, const Plan& newest, Evicted& evicted) {
  const int64_t plans_before = plans_.size();
  const int64_t size_bytes = newest.size_bytes();
  plans_.ReweighNewest(size_bytes);
  if (size_bytes > limits_.max_bytes) evicted.push_back(plans_.Pop(newest_key));
  while (!plans_.empty() &&
         (plans_.size() > limits_.max_plans || plans_.weight() > limits_.max_bytes)) {
    evicted.push_back(plans_.PopOldest());
  }
  stats_.evictions += plans_before - plans_.size();
}

}  // namespace kernelwire
