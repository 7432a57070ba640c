#include "server/engine/scheduling/fair_threads.h"

#include <utility>

namespace kernelwire {

FairThreads::FairThreads(int threads, const Limits& limits) : tasks_(threads, limits) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Serve(); });
}

FairThreads::~FairThreads() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

void FairThreads::Post(std::string_view tenant, Seconds estimate, Task task) {
  const absl::MutexLock lock(mutex_);
  tasks_.Push(tenant, estimate, std::move(task));
}

void FairThreads::Serve() {
  const auto wanted = [this] { return stopping_ || tasks_.CanPop(); };
  const absl::MutexLock lock(mutex_);
  while (mutex_.Await(absl::Condition(&wanted)), tasks_.CanPop()) {
    auto [task, grant] = tasks_.Pop();
    mutex_.unlock();
    std::exchange(task, nullptr)();
    mutex_.lock();
    tasks_.End(grant, /*ran=*/true);
  }
}

}  // namespace kernelwire
