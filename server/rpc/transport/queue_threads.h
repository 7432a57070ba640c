#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "grpcpp/completion_queue.h"
#include "server/engine/engine.h"

namespace kernelwire {

// The threads that run the events of a completion queue, and poll the engine between them.
//
// A call is quickest when one thread reads it, launches it, sees it end and replies. But a thread
// that sleeps in gRPC takes over the sockets, and every message would have to wake it first. So on
// a GPU only the first thread ever sleeps there. The others are parked outside, join one by one
// while those at work have no time to spare, and leave when they have too little to do.
class QueueThreads {
 public:
  // With nothing left on the GPU, the first thread looks for a request for `spin` before it sleeps.
  QueueThreads(grpc::CompletionQueue& queue, Engine& engine, int threads,
               std::chrono::microseconds spin);
  // Runs what is left on the queue, which must have been shut down.
  ~QueueThreads();

 private:
  using Clock = std::chrono::steady_clock;
  enum class Turn : uint8_t { kEvent, kNothing, kShutDown };

  // Runs the next event, if one comes by the deadline.
  Turn Take(gpr_timespec deadline);
  void ServeWithoutPolling();
  // Until the queue is shut down or, unless `is_first`, the thread can be spared.
  void ServeAndPoll(bool is_first);
  // For the first thread, whose last event was `quiet` ago. None if it is to spin.
  std::optional<gpr_timespec> SleepDeadline(Clock::duration quiet) const;

  void CallForHelp();
  // False once the threads are to end.
  bool WaitToHelp();

  grpc::CompletionQueue& queue_;
  Engine& engine_;
  const std::chrono::microseconds spin_;
  const int max_helping_;
  std::atomic<int> helping_ = 0;  // From the call for a helper until it leaves.

  absl::Mutex mutex_;
  bool needs_help_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace kernelwire
