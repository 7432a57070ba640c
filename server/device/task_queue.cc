#include "server/device/task_queue.h"

#include <utility>

namespace kernelwire {

TaskQueue::TaskQueue(int threads) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this] {
      while (Task task = Take()) task();
    });
  }
}

TaskQueue::~TaskQueue() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

void TaskQueue::Post(Task task) {
  const absl::MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
}

TaskQueue::Task TaskQueue::Take() {
  const auto wanted = [this] { return stopping_ || !tasks_.empty(); };
  const absl::MutexLock lock(mutex_, absl::Condition(&wanted));
  if (tasks_.empty()) return nullptr;
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace kernelwire
