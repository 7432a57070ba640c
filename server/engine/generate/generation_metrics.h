#pragma once

#include <cstdint>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/execution/histogram.h"
#include "server/engine/generate/step_scheduler.h"

namespace kernelwire {

// Sums over all language models. Thread-safe.
class GenerationMetrics {
 public:
  struct Counts : StepScheduler::Stats {
    int64_t cache_tokens = 0;
    int64_t steps = 0;
  };

  // For one model whose counts have changed.
  void Replace(const Counts& before, const Counts& after) {
    const absl::MutexLock lock(mutex_);
    for (const Member count : kMembers) counts_.*count += after.*count - before.*count;
  }
  Counts counts() const {
    const absl::MutexLock lock(mutex_);
    return counts_;
  }

  Histogram first_token;
  Histogram between_tokens;

 private:
  using Member = int64_t Counts::*;
  static constexpr Member kMembers[] = {&Counts::running,
                                        &Counts::waiting,
                                        &Counts::held_tokens,
                                        &Counts::prompt_tokens,
                                        &Counts::cached_tokens,
                                        &Counts::new_tokens,
                                        &Counts::preemptions,
                                        &Counts::proposed_tokens,
                                        &Counts::accepted_tokens,
                                        &Counts::cache_tokens,
                                        &Counts::steps};
  static_assert(sizeof kMembers / sizeof(Member) == sizeof(Counts) / sizeof(int64_t));

  mutable absl::Mutex mutex_;
  Counts counts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelwire
