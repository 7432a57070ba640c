#pragma once

#include <cstdint>
#include <stop_token>
#include <utility>

#include "absl/functional/function_ref.h"
#include "kernels/cpu/thread_pool.h"

namespace kernelwire::cpu {

// One call's use of the thread pool. Once the call is stopped, kernels return early and leave their
// outputs unfinished. A kernel whose single chunk can be long asks stopped() inside it.
class Workers {
 public:
  explicit Workers(ThreadPool& pool) : pool_(pool) {}

  void set_stop_token(std::stop_token stop) { stop_ = std::move(stop); }
  bool stopped() const { return stop_.stop_requested(); }

  // See ThreadPool::ParallelFor.
  void ParallelFor(int64_t count, int64_t grain, absl::FunctionRef<void(int64_t, int64_t)> body) {
    pool_.ParallelFor(count, grain, stop_, body);
  }

 private:
  ThreadPool& pool_;
  std::stop_token stop_;
};

}  // namespace kernelwire::cpu
