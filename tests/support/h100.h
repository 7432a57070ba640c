#pragma once

#include <cstdint>

#include "server/device/device_info.h"

namespace kernelwire {

// To plan for, on a machine that has none.
inline DeviceInfo H100() {
  return {.kind = DeviceKind::kCuda,
          .compute_capability = 90,
          .processors = 132,
          .memory_bytes = int64_t{80} << 30,
          .l2_bytes = 50 << 20,
          .shared_memory_bytes = 227 << 10};
}

}  // namespace kernelwire
