#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <atomic>

namespace kernelwire::cpu {

struct ThreadPool::Loop {
  void RunChunks() {
    for (int64_t begin = next.fetch_add(grain); begin < count && !stop.stop_requested();
         begin = next.fetch_add(grain)) {
      body(begin, std::min(begin + grain, count));
    }
  }

  const int64_t count;
  const int64_t grain;
  const std::stop_token& stop;
  const absl::FunctionRef<void(int64_t, int64_t)> body;
  std::atomic<int64_t> next = 0;
  int helpers = 0;  // Guarded by the pool's mutex.
};

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) threads_.emplace_back([this] { Serve(); });
}

ThreadPool::~ThreadPool() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

void ThreadPool::ParallelFor(int64_t count, int64_t grain, const std::stop_token& stop,
                             absl::FunctionRef<void(int64_t, int64_t)> body) {
  Loop loop{.count = count, .grain = std::max<int64_t>(grain, 1), .stop = stop, .body = body};
  if (count <= loop.grain || threads_.empty()) return loop.RunChunks();
  {
    const absl::MutexLock lock(mutex_);
    loops_.push_back(&loop);
  }
  loop.RunChunks();
  const absl::MutexLock lock(mutex_);
  std::erase(loops_, &loop);
  const auto unused = [&loop] { return loop.helpers == 0; };
  mutex_.Await(absl::Condition(&unused));
}

void ThreadPool::Serve() {
  const auto wanted = [this] { return stopping_ || !loops_.empty(); };
  const absl::MutexLock lock(mutex_);
  while (mutex_.Await(absl::Condition(&wanted)), !stopping_) {
    Loop* loop = loops_.front();
    ++loop->helpers;
    mutex_.unlock();
    loop->RunChunks();
    mutex_.lock();
    std::erase(loops_, loop);
    --loop->helpers;
  }
}

}  // namespace kernelwire::cpu
