#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <random>
#include <span>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "client/cli/load/options.h"
#include "client/cli/load/sender.h"
#include "client/cli/load/tally.h"
#include "client/cli/load/workload.h"

namespace kernelwire::cli::load {

// One step of a sweep, as all of its generators see it. It outlives them.
struct Step {
  const Options& options;
  std::span<const Workload> workloads;
  Clock::duration timeout;
  int number = 0;  // Its place in the sweep. No two steps have the same prompts.

  // One of the two is 0.
  int concurrency = 0;
  double rate = 0;

  Clock::time_point start;
  Clock::time_point warm;  // The measured time begins.
  Clock::time_point end;
};

// Makes one connection's share of a step's calls, from its construction on, and counts what
// becomes of each. Thread-safe.
class Generator {
 public:
  // Since the start, for showing progress.
  struct Progress {
    int64_t sent = 0;
    int64_t ok = 0;
    int64_t failed = 0;
    int64_t tokens = 0;
  };

  // It is number `index` of options.connections.
  Generator(const Step& step, int index, Channel channel);

  // Ends the step early. Calls that are on their way are cancelled.
  void Stop();
  // Whether it will make no more calls, and all have ended. Only then may it be destroyed.
  bool is_done() const { return !is_starting_calls_ && pending_ == 0; }

  Progress progress() const;
  // By workload.
  std::vector<Tally> tallies() const;

 private:
  std::unique_ptr<Sender> NewSender(Channel channel);

  void StartClosedLoop();
  void RunOpenLoop();
  // Waits until `planned`, and then for room. Says whether the call is still worth sending.
  bool WaitUntilDue(Clock::time_point planned);
  // Counts the calls of an open loop that are due from `next` on, without going through them.
  void CountBacklogAsNotSent(Clock::time_point next);

  void Send(Clock::time_point planned);
  void Receive(const Call& call, const absl::Status& status, const v1::ExecuteResponse& response);
  void ReceiveTokens(const Call& call, const Output& before, const v1::GenerateResponse& message,
                     Clock::time_point now);
  bool Chance(double percent) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsMeasured(Clock::time_point time) const { return time >= step_.warm && time < step_.end; }

  const Step& step_;
  const int index_;
  absl::Notification stopped_;
  std::atomic<bool> is_starting_calls_ = true;
  std::atomic<int64_t> pending_ = 0;

  mutable absl::Mutex mutex_;
  std::mt19937_64 random_ ABSL_GUARDED_BY(mutex_);
  std::discrete_distribution<size_t> mix_ ABSL_GUARDED_BY(mutex_);
  std::vector<size_t> next_variants_ ABSL_GUARDED_BY(mutex_);
  Clock::duration last_latency_ ABSL_GUARDED_BY(mutex_){};
  std::vector<Tally> tallies_ ABSL_GUARDED_BY(mutex_);
  Progress progress_ ABSL_GUARDED_BY(mutex_);

  const std::unique_ptr<Sender> sender_;
  std::jthread starter_;
};

}  // namespace kernelwire::cli::load
