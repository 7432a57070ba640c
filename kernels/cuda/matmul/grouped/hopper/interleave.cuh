#pragma once

// The MMA wants each lane of a quad to hold two adjacent weights of every eight, but ldmatrix gives
// it a whole word: eight adjacent 4-bit codes, or four 8-bit ones. A sum does not care about the
// order of its terms, so the weights stay as they are, and the rows of a are reordered to suit
// them.
//
//   4 bits   0 4 8 12 16 20 24 28 | 1 5 9 13 17 21 25 29 | 2 6 10 … | 3 7 11 …
//   8 bits   0 1 4  5  8  9 12 13 | 2 3 6  7 10 11 14 15

#include <cstdint>
#include <cute/config.hpp>

namespace kernelwire::cuda::hopper::grouped {

// 16-bit numbers in a unit of 16 bytes.
inline constexpr int kUnitElements = 8;

// One unit of the interleaved row.
CUTE_DEVICE uint4 InterleavedUnit(const uint16_t* row, uint32_t unit, int weight_bits) {
  if (weight_bits == 16) return reinterpret_cast<const uint4*>(row)[unit];
  const bool has_nibbles = weight_bits == 4;
  const uint16_t* first =
      row + (has_nibbles ? unit / 4 * 32 + unit % 4 : unit / 2 * 16 + unit % 2 * 2);
  const auto pair_of = [&](int lane) -> uint32_t {
    return has_nibbles ? first[8 * lane] | first[8 * lane + 4] << 16
                       : *reinterpret_cast<const uint32_t*>(first + 4 * lane);
  };
  return {pair_of(0), pair_of(1), pair_of(2), pair_of(3)};
}

// The other way round: sends one unit of a plain row to its places in the interleaved one.
CUTE_DEVICE void StoreInterleaved(uint4 numbers, uint4* row, uint32_t unit, int weight_bits) {
  const auto [x, y, z, w] = numbers;
  if (weight_bits == 16) {
    row[unit] = numbers;
  } else if (weight_bits == 8) {
    uint2* first = reinterpret_cast<uint2*>(row + unit / 2 * 2) + unit % 2;
    first[0] = {x, z};
    first[2] = {y, w};
  } else {
    uint32_t* first = reinterpret_cast<uint32_t*>(row + unit / 4 * 4) + unit % 4;
    first[0] = __byte_perm(x, z, 0x5410);
    first[4] = __byte_perm(x, z, 0x7632);
    first[8] = __byte_perm(y, w, 0x5410);
    first[12] = __byte_perm(y, w, 0x7632);
  }
}

}  // namespace kernelwire::cuda::hopper::grouped
