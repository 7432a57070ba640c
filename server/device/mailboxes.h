#pragma once

// A CUDA stream's counters are followed by memory through which a kernel's thread blocks hand data
// to each other. Kernels find it 0 and leave it 0, as they do the counters.

#include <cstdint>

#include "server/device/launch_context.h"

namespace kernelwire {

inline constexpr int64_t kStreamMailboxBytes = 1536 << 10;
// What the owner of a stream allocates and clears for both.
inline constexpr int64_t kStreamZeroBytes =
    kStreamCounters * sizeof(uint32_t) + kStreamMailboxBytes;

inline void* MailboxesOf(const LaunchContext& context) {
  return context.counters + kStreamCounters;
}

}  // namespace kernelwire
