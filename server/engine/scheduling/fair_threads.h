#pragma once

#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/admission/limits.h"
#include "server/engine/caller.h"
#include "server/engine/scheduling/fair_queue.h"

namespace kernelwire {

// A thread pool with fair queueing between tenants. Thread-safe.
class FairThreads {
 public:
  using Task = absl::AnyInvocable<void()>;

  FairThreads(int threads, const Limits& limits);
  // Runs what has been posted first.
  ~FairThreads();

  void Post(std::string_view tenant, Seconds estimate, Task task);
  // Gives `done` the result of `work()`, which does not run if the caller has given up by then.
  template <typename Work, typename Then>
  void Run(const Caller& caller, Seconds estimate, Work work, Then done) {
    Post(caller.tenant, estimate,
         [caller, work = std::move(work), done = std::move(done)]() mutable {
           absl::Status given_up = caller.GivenUp();
           given_up.ok() ? done(work()) : done(std::move(given_up));
         });
  }

 private:
  void Serve();

  absl::Mutex mutex_;
  FairQueue<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace kernelwire
