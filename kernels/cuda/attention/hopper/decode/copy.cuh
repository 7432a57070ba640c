#pragma once

// How the decode kernels copy a cache that TMA does not, with cp.async.

#include <cstdint>

#include "kernels/cuda/hopper/shared_tile.cuh"

namespace kernelwire::cuda::hopper {

inline constexpr int kUnitBytes = 16;

// Starts to copy a unit to the shared-memory address `to`, as one piece or two. Pieces from
// `bytes` on become zeros. Each key is read once, so it should not push anything else out of L2.
template <bool kInHalves>
CUTE_DEVICE void CopyUnit(uint32_t to, const char* from, int bytes) {
  constexpr auto kHint = static_cast<uint64_t>(CacheHint::EVICT_FIRST);
  if constexpr (kInHalves) {
#pragma unroll
    for (int byte = 0; byte < kUnitBytes; byte += kUnitBytes / 2) {
      asm volatile(
          "{ .reg .pred p; setp.le.s32 p, %2, %3;"
          "  cp.async.ca.shared.global.L2::cache_hint [%0], [%1], 8, p, %4; }"
          :
          : "r"(to + byte), "l"(from + byte), "r"(bytes), "r"(byte), "l"(kHint)
          : "memory");
    }
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0;"
        "  cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }"
        :
        : "r"(to), "l"(from), "r"(uint32_t{bytes <= 0}), "l"(kHint)
        : "memory");
  }
}

}  // namespace kernelwire::cuda::hopper
