#include "server/app/lifecycle.h"

#include <poll.h>
#include <unistd.h>

#include <csignal>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"

namespace kernelwire {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kHousekeepingPeriodMs = 100;
// After the device is lost: time for the last replies to leave, and for health checks to report it.
constexpr std::chrono::seconds kLostDeviceLinger(1);

void RunHousekeepingWhile(Engine& engine, absl::FunctionRef<bool()> condition,
                          Clock::time_point until = Clock::time_point::max()) {
  while (engine.RunHousekeeping(), condition() && Clock::now() < until) {
    poll(nullptr, 0, kHousekeepingPeriodMs);  // A sleep that a signal cuts short.
  }
}

}  // namespace

// A handler, not sigwait: OpenBLAS starts threads before main could block the signals for them.
const std::atomic<bool>& CatchStopSignals() {
  static constinit std::atomic<bool> stopping = false;
  struct sigaction action{};
  action.sa_handler = [](int number) {
    if (!stopping.exchange(true)) return;
    std::signal(number, SIG_DFL);
    std::raise(number);
    _exit(128 + number);  // As a container's PID 1, the process is immune to the default action.
  };
  action.sa_flags = SA_NODEFER | SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
  sigaction(SIGINT, &action, nullptr);
  return stopping;
}

absl::Status RunUntilStopped(Engine& engine, const std::atomic<bool>& stopping,
                             const ShutdownTimes& times,
                             absl::FunctionRef<void()> report_not_serving) {
  const auto is_healthy = [&engine] { return engine.health().ok(); };
  const auto open_leases = [&engine] { return engine.tensors().leases().stats().leases; };
  RunHousekeepingWhile(engine, [&] { return is_healthy() && !stopping; });

  engine.Drain();
  report_not_serving();
  if (is_healthy() && open_leases() > 0) {
    LOG(INFO) << "stopping: open leases (" << open_leases() << ") may work for "
              << times.lease_grace.count() << " s more";
    RunHousekeepingWhile(
        engine, [&] { return is_healthy() && open_leases() > 0; },
        Clock::now() + times.lease_grace);
  }

  if (is_healthy()) engine.Close();
  bool is_idle = false;  // Latched, since refusing a late call makes the engine briefly busy.
  const auto owes_answers = [&] {
    is_idle = is_idle || engine.idle();
    return !is_idle || engine.admission().inflight_bytes() > 0;
  };
  RunHousekeepingWhile(
      engine, [&] { return is_healthy() && owes_answers(); }, Clock::now() + times.drain);

  if (!is_healthy())
    RunHousekeepingWhile(engine, [] { return true; }, Clock::now() + kLostDeviceLinger);
  ABSL_RETURN_IF_ERROR(engine.health());
  if (!is_idle) return absl::DeadlineExceededError("calls are still running after --drain_seconds");
  return absl::OkStatus();
}

}  // namespace kernelwire
