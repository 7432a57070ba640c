#pragma once

#include <cstdint>

#include "server/device/device_info.h"

namespace kernelwire {

// The limits that decide how much memory the server takes, named as their flags are.
struct MemoryBudget {
  int64_t max_memory_bytes = 0;
  int64_t max_staging_bytes = 0;
  int64_t max_message_bytes = 0;
  int64_t max_inflight_bytes = 0;
  int64_t max_bound_plan_bytes = 0;
  int64_t plan_cache_bytes = 0;
};

// Replaces each 0 in `given` with a default. The defaults share what the process itself and the
// given limits leave of `host_bytes`, so that all can be reached at once.
MemoryBudget WithDefaults(MemoryBudget given, int64_t host_bytes, const DeviceInfo& device);

}  // namespace kernelwire
