#pragma once

#include <cstdint>
#include <deque>
#include <stop_token>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"

namespace kernelwire::cpu {

// The threads that CPU kernels share. Thread-safe.
class ThreadPool {
 public:
  // `threads` includes the caller of ParallelFor, so 1 starts none.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Calls body(begin, end) for each chunk of [0, count), `grain` items long, and returns when all
  // are done. The chunks do not depend on the number of threads, so neither do results. No chunk
  // begins once `stop` is requested.
  void ParallelFor(int64_t count, int64_t grain, const std::stop_token& stop,
                   absl::FunctionRef<void(int64_t, int64_t)> body);

 private:
  struct Loop;

  void Serve();

  absl::Mutex mutex_;
  std::deque<Loop*> loops_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace kernelwire::cpu
