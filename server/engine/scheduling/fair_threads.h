#pragma once

#include <string_view>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/admission/limits.h"
#include "server/engine/scheduling/fair_queue.h"

namespace kernelwire {

// A fixed number of threads at which the tenants take fair turns. Thread-safe.
class FairThreads {
 public:
  using Task = absl::AnyInvocable<void()>;

  FairThreads(int threads, const Limits& limits);
  // Runs what has been posted first.
  ~FairThreads();

  void Post(std::string_view tenant, Seconds estimate, Task task);

 private:
  void Serve();

  absl::Mutex mutex_;
  FairQueue<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace kernelwire
