#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/lru_cache.h"

namespace kernelwire {

class Plan;

// The most recently used plans, by plan key. Thread-safe. A plan stays valid after its eviction.
//
// Plans grow as they gain variants, so each is measured again whenever it is used. One that alone
// exceeds the limit in bytes is not kept.
class PlanCache {
 public:
  struct Limits {
    int64_t max_plans = 1024;
    int64_t max_bytes = int64_t{1} << 30;
  };
  struct Stats {
    int64_t plans = 0;
    int64_t size_bytes = 0;
    int64_t hits = 0;
    int64_t misses = 0;
    int64_t evictions = 0;
  };
  using CompileFn = absl::FunctionRef<absl::StatusOr<std::shared_ptr<const Plan>>()>;

  explicit PlanCache(Limits limits);

  // Never waits for a compile. Counts a hit if it finds the plan, and nothing otherwise.
  std::shared_ptr<const Plan> Find(std::string_view key);
  // Counts a hit or a miss. Callers that miss on the same key wait for one compile, which runs
  // outside the lock. A failure is neither kept nor shared, since its message has the caller's
  // names.
  absl::StatusOr<std::shared_ptr<const Plan>> GetOrCompile(std::string_view key, CompileFn compile);

  Stats stats() const;

 private:
  using Evicted = std::vector<std::shared_ptr<const Plan>>;
  struct Compilation {
    bool done = false;
    std::shared_ptr<const Plan> plan;  // Null if it failed.
  };

  // These move what they evict to `evicted`, for the caller to destroy outside the lock.
  std::shared_ptr<const Plan> FindLocked(std::string_view key, Evicted& evicted)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EnforceLimits(std::string_view newest_key, const Plan& newest, Evicted& evicted)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Limits limits_;
  mutable absl::Mutex mutex_;
  LruCache<std::string, std::shared_ptr<const Plan>> plans_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, std::shared_ptr<Compilation>> compiling_ ABSL_GUARDED_BY(mutex_);
  Stats stats_ ABSL_GUARDED_BY(mutex_);  // Only the counts of events.
};

}  // namespace kernelwire
