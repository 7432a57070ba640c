#pragma once

#include <cstdint>
#include <cute/config.hpp>

namespace kernelwire::cuda::hopper::grouped {

inline constexpr int kTinyExponent = 126;

// Nibble `pair` of each half of `codes`, as bfloat16s that are 2^kTinyExponent times too small.
// E2M1's bits go to the sign, the bottom of the exponent and the top of the mantissa. One selection
// moves two nibbles' magnitudes that far from their signs.
CUTE_DEVICE uint32_t TinyBFloat16Pair(uint32_t codes, int pair) {
  uint32_t spread;
  asm("lop3.b32 %0, %1, %2, 0x88008800, 0xE4;"
      : "=r"(spread)
      : "r"(pair < 2 ? codes << 8 : codes), "r"(pair < 2 ? codes << 2 : codes >> 6));
  return (pair % 2 == 0 ? spread << 4 : spread) & 0x81C081C0;
}

}  // namespace kernelwire::cuda::hopper::grouped
