#pragma once

#include <algorithm>
#include <cstdint>

#include "base/portable.h"

namespace kernelwire::cuda {

inline constexpr int kWarpSize = 32;

// The blocks of a one-dimensional grid whose kernel strides over `items` in chunks of
// `items_per_block`. Striding keeps the grid's limits from showing through.
inline unsigned BlocksFor(int64_t items, int64_t items_per_block) {
  constexpr int64_t kMaxBlocks = int64_t{1} << 20;
  return static_cast<unsigned>(std::clamp<int64_t>(CeilDiv(items, items_per_block), 1, kMaxBlocks));
}

}  // namespace kernelwire::cuda
