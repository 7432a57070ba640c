#pragma once

// The tiled kernel's shapes, and which one a product gets.

#include <cstdint>

#include "base/portable.h"

namespace kernelwire::cuda::hopper::tiled {

// What one block works on.
struct Shape {
  int rows;
  int columns;  // Of accumulators. A gate has two for each column of c.
  int stages;
  int cluster_blocks = 1;  // One above the other.

  friend constexpr bool operator==(Shape a, Shape b) = default;
};

// Two blocks of either of the first two fit a multiprocessor.
inline constexpr Shape kTiny{.rows = 64, .columns = 64, .stages = 6};
inline constexpr Shape kSmall{.rows = 64, .columns = 128, .stages = 4};
inline constexpr Shape kMedium{.rows = 128, .columns = 128, .stages = 6};
inline constexpr Shape kLarge{.rows = 128, .columns = 256, .stages = 4, .cluster_blocks = 2};

struct Product {
  constexpr int64_t Down(Shape shape) const { return CeilDiv(rows, shape.rows); }
  constexpr int64_t Across(Shape shape) const {
    return CeilDiv(columns, gated ? shape.columns / 2 : shape.columns);
  }
  constexpr int64_t Tiles(Shape shape) const { return Down(shape) * Across(shape); }

  // Whether there are five large tiles for each block that has nothing to do: below an odd last row
  // of tiles, or in a last round that is not full.
  constexpr bool FillsLargeTiles() const {
    const int64_t blocks = RoundUp(Down(kLarge), kLarge.cluster_blocks) * Across(kLarge);
    return RoundUp(blocks, multiprocessors) - Tiles(kLarge) <= Tiles(kLarge) / 5;
  }

  // Small tiles spread a small product over more multiprocessors, and large ones read less from L2.
  constexpr Shape BestShape() const {
    if (!gated && Tiles(kTiny) <= multiprocessors) return kTiny;
    if (FillsLargeTiles()) return kLarge;
    return Tiles(kSmall) <= int64_t{3} * multiprocessors ? kSmall : kMedium;
  }

  int64_t rows;
  int64_t columns;  // Of c.
  bool gated;
  int multiprocessors;
};

}  // namespace kernelwire::cuda::hopper::tiled
