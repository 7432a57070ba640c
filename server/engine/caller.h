#pragma once

#include <stop_token>
#include <string>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"

namespace kernelwire {

// On whose behalf the engine works.
struct Caller {
  // Graph ids, leases and resident tensors are visible only to the tenant that made them.
  std::string tenant;
  // Once stop is requested, work that has not begun to run never does, and ends as CANCELLED.
  // Nor does a lease gain anything whose id the caller would never learn.
  std::stop_token cancelled;
};

inline absl::Status Cancelled() { return absl::CancelledError("the call was cancelled"); }

// These run exactly once, on any thread, perhaps before the call that took them returns. No lock of
// the engine's is held, and they must not block.
template <typename Result>
using Done = absl::AnyInvocable<void(absl::StatusOr<Result>)>;
using StatusDone = absl::AnyInvocable<void(absl::Status)>;

}  // namespace kernelwire
