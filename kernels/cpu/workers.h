#pragma once

#include <cstdint>
#include <deque>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"

namespace kernelwire::cpu {

// The threads that CPU kernels share. Thread-safe.
class Workers {
 public:
  // `threads` includes the caller of ParallelFor, so 1 starts none.
  explicit Workers(int threads);
  ~Workers();

  // Calls body(begin, end) for each piece of [0, count), `grain` items long, and returns when all
  // are done. The pieces do not depend on the number of threads, so neither do results.
  void ParallelFor(int64_t count, int64_t grain, absl::FunctionRef<void(int64_t, int64_t)> body);

 private:
  struct Loop;

  void Serve();

  absl::Mutex mutex_;
  std::deque<Loop*> loops_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace kernelwire::cpu
