#include "server/rpc/transport/queue_threads.h"

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "server/rpc/transport/rpc.h"

namespace kernelwire {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// Work that has taken this long no longer notices being polled once a millisecond.
constexpr milliseconds kBusySpin(100);
// Over each window, a thread works out the share of its time in which it had something to do.
constexpr milliseconds kWindow(2);
constexpr double kShareToCallForHelp = 0.75;
constexpr double kShareToLeave = 0.3;
// A long turn without an event may have read part of a large message, or only waited for threads
// that spin too. It counts as work only soon after an event that left many bytes in flight, or
// idle threads would keep each other at work.
constexpr microseconds kLongTurn(30);
constexpr int64_t kBulkBytes = int64_t{64} << 10;
constexpr milliseconds kBulkMemory(8);

}  // namespace

QueueThreads::QueueThreads(grpc::CompletionQueue& queue, Engine& engine, int threads,
                           microseconds spin)
    : queue_(queue), engine_(engine), spin_(spin), max_helping_(threads - 1) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this, is_first = i == 0] {
      if (!engine_.executor().needs_polling())
        return ServeWithoutPolling();  // Its kernels need the cores.
      if (is_first) return ServeAndPoll(is_first);
      while (WaitToHelp()) {
        ServeAndPoll(is_first);
        --helping_;
      }
    });
  }
}

QueueThreads::~QueueThreads() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

QueueThreads::Turn QueueThreads::Take(gpr_timespec deadline) {
  void* tag = nullptr;
  bool ok = false;
  const grpc::CompletionQueue::NextStatus next = queue_.AsyncNext(&tag, &ok, deadline);
  if (next == grpc::CompletionQueue::SHUTDOWN) return Turn::kShutDown;
  if (next == grpc::CompletionQueue::TIMEOUT) return Turn::kNothing;
  (*absl::WrapUnique(static_cast<Event*>(tag)))(ok);
  return Turn::kEvent;
}

void QueueThreads::ServeWithoutPolling() {
  while (Take(gpr_inf_future(GPR_CLOCK_MONOTONIC)) != Turn::kShutDown) {
  }
}

void QueueThreads::ServeAndPoll(bool is_first) {
  Clock::time_point now = Clock::now();
  Clock::time_point last_event = now;
  Clock::time_point window_start = now;
  Clock::time_point bulk_end = now;
  Clock::duration busy{0};
  while (true) {
    engine_.executor().Poll();
    // A job that ends counts too: a generation may run step after step and send nothing.
    last_event = std::max(last_event, engine_.executor().scheduler().last_end());
    const std::optional<gpr_timespec> sleep_until =
        is_first ? SleepDeadline(now - last_event) : std::nullopt;
    const Turn turn = Take(sleep_until.value_or(gpr_inf_past(GPR_CLOCK_MONOTONIC)));
    if (turn == Turn::kShutDown) return;

    const Clock::time_point began = std::exchange(now, Clock::now());
    if (turn == Turn::kEvent) {
      last_event = now;
      if (engine_.admission().inflight_bytes() >= kBulkBytes) bulk_end = now + kBulkMemory;
    }
    const bool worked = turn == Turn::kEvent || (now < bulk_end && now - began > kLongTurn);
    if (worked && !sleep_until) busy += now - began;
    if (now - window_start < kWindow) continue;

    const double share = std::chrono::duration<double>(busy) / (now - window_start);
    if (share > kShareToCallForHelp) CallForHelp();
    if (share < kShareToLeave && !is_first) return;
    window_start = now;
    busy = {};
  }
}

std::optional<gpr_timespec> QueueThreads::SleepDeadline(Clock::duration quiet) const {
  // A helper may admit a call and leave, so this thread must be awake to see that it is not idle.
  if (quiet < spin_ || helping_ > 0) return std::nullopt;
  if (engine_.idle()) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  if (quiet < kBusySpin) return std::nullopt;
  return gpr_time_from_millis(1, GPR_TIMESPAN);
}

void QueueThreads::CallForHelp() {
  const absl::MutexLock lock(mutex_);
  if (needs_help_ || helping_ == max_helping_) return;
  needs_help_ = true;
  ++helping_;
}

bool QueueThreads::WaitToHelp() {
  const auto is_wanted = [this] { return needs_help_ || stopping_; };
  const absl::MutexLock lock(mutex_, absl::Condition(&is_wanted));
  needs_help_ = false;
  return !stopping_;
}

}  // namespace kernelwire
