#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace kernelwire {

class Plan;

// The most recently used plans, by plan key. Thread-safe. A plan stays valid after its eviction.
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
  // outside the lock. A failure is neither kept nor shared, since it speaks of its caller's names.
  absl::StatusOr<std::shared_ptr<const Plan>> GetOrCompile(std::string_view key, CompileFn compile);

  Stats stats() const;
};

}  // namespace kernelwire
