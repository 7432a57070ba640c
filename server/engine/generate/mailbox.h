#pragma once

#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/device/task_queue.h"

namespace kernelwire {

// The messages of an actor: an object that many threads post to, and that one at a time works on.
class Mailbox {
 public:
  using Messages = std::vector<TaskQueue::Task>;

  // Returns whether nobody is reading. The caller must then have someone read until they can leave.
  bool Put(TaskQueue::Task message) {
    const absl::MutexLock lock(mutex_);
    messages_.push_back(std::move(message));
    return !std::exchange(has_reader_, true);
  }

  Messages Take() {
    const absl::MutexLock lock(mutex_);
    return std::exchange(messages_, {});
  }

  // Fails if more has come since Take.
  bool TryToLeave() {
    const absl::MutexLock lock(mutex_);
    has_reader_ = !messages_.empty();
    return !has_reader_;
  }

 private:
  absl::Mutex mutex_;
  Messages messages_ ABSL_GUARDED_BY(mutex_);
  bool has_reader_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kernelwire
