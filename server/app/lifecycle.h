#pragma once

#include <atomic>
#include <chrono>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/engine/engine.h"

namespace kernelwire {

struct ShutdownTimes {
  std::chrono::seconds lease_grace;  // For open leases to go on working.
  std::chrono::seconds drain;        // After that, for admitted calls to finish.
};

// A flag that SIGTERM and SIGINT set from now on. A second signal ends the process at once.
const std::atomic<bool>& CatchStopSignals();

// Runs the engine's housekeeping until `stopping` is set or the device is lost, and then drains the
// engine. Calls `report_not_serving` as soon as new work is refused. If the result is OK, the
// engine is idle. If not, the device may still have work, and the engine's destructor may hang.
absl::Status RunUntilStopped(Engine& engine, const std::atomic<bool>& stopping,
                             const ShutdownTimes& times,
                             absl::FunctionRef<void()> report_not_serving);

}  // namespace kernelwire
