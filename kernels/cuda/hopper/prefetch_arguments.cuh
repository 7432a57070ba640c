#pragma once

#include <cstdint>
#include <cute/config.hpp>

namespace kernelwire::cuda::hopper {

// A launch starts with a cold constant cache, and a thread stalls for over 100 cycles on each line
// of the kernel's arguments that it is the first to read. A thread with time to spare can read them
// for the others.
template <typename Arguments>
CUTE_DEVICE void PrefetchArguments(const Arguments& arguments) {
  constexpr int kLineWords = 16;
  const auto* words = reinterpret_cast<const uint32_t*>(&arguments);
  uint32_t all = words[sizeof(Arguments) / sizeof(uint32_t) - 1];
#pragma unroll
  for (int i = 0; i < sizeof(Arguments) / sizeof(uint32_t); i += kLineWords) all ^= words[i];
  // A use that does no harm, and that the compiler cannot drop.
  if (all == 1) __nanosleep(1);
}

}  // namespace kernelwire::cuda::hopper
