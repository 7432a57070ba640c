#pragma once

// The swap-AB kernel's tiles, and how a product is cut into them.

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "base/data_type.h"
#include "base/portable.h"

namespace kernelwire::cuda::hopper::swap_ab {

// A consumer's columns of accumulators. A gate has two for each column of c.
inline constexpr int kConsumerColumns = 64;
inline constexpr std::array kTileRows = {8, 16, 32, 64, 128, 256};
inline constexpr int kMaxSplits = 4;  // The splits of a tile form a cluster.
// Taller tiles have no registers for a second set of accumulators.
inline constexpr int kMaxRowsForStepSums = 64;

// Warpgroups. The tallest tile's accumulators leave registers for only two.
constexpr int Consumers(int tile_rows) { return tile_rows > 128 ? 2 : 4; }

// The K of one stage of the ring.
constexpr int StepK(DataType weight_type, int tile_rows) {
  const int bits = BitsOf(weight_type);
  return bits == 16 || tile_rows > (bits == 8 ? 64 : 128) ? 64 : 128;
}

struct Tiling {
  // Consumers that have the same columns take the steps along K in turn.
  KW_HOST_DEVICE constexpr int ways() const { return Consumers(rows) / width; }
  KW_HOST_DEVICE constexpr int columns() const { return width * kConsumerColumns; }
  // Only if one consumer has all of K for its columns can a block go on to another tile. With
  // 128 rows it lacks the registers to keep accumulators while it finishes others.
  constexpr bool is_persistent() const { return splits == 1 && ways() == 1 && rows != 128; }

  int rows = 0;
  int width = 0;   // In consumers.
  int splits = 0;  // Of K, between blocks.
};

struct Product {
  constexpr int64_t Steps(Tiling tiling) const {
    return CeilDiv(CeilDiv(k, StepK(weight_type, tiling.rows)), tiling.splits);
  }
  constexpr int64_t Tiles(Tiling tiling) const {
    return CeilDiv(rows, tiling.rows) * CeilDiv(columns, tiling.columns() / (gated ? 2 : 1));
  }

  // In nanoseconds, roughly. The constants are fitted to an H200.
  constexpr double Time(Tiling tiling) const {
    // Clusters of more than two leave some multiprocessors of each GPC idle.
    const int usable = tiling.splits <= 2 ? multiprocessors : multiprocessors * 9 / 11;
    const int64_t rounds = CeilDiv(Tiles(tiling), std::max(usable / tiling.splits, 1));
    const double weight_bytes = BitsOf(weight_type) / 8.0;

    // A block's time for each unit of K: to widen and multiply, or to load. Weights come from
    // beyond L2, and so more slowly.
    const double widen = IsHalf(weight_type) ? 0 : 1.1;
    const double multiply =
        tiling.width * std::max(widen + 0.0135 * tiling.rows, 0.017 * tiling.rows);
    const auto tile_rows = static_cast<double>(std::min<int64_t>(rows, tiling.rows));
    const double tile_bytes = tiling.columns() * weight_bytes;
    const double load = std::max((tile_bytes + 2 * tile_rows) / 120, tile_bytes / 45);
    const auto block_k =
        static_cast<double>(rounds * Steps(tiling) * StepK(weight_type, tiling.rows));
    const double memory = static_cast<double>(columns * k) * (gated ? 2 : 1) * weight_bytes / 4000;

    const double epilogue =
        (tiling.splits > 1 ? 900 : 0) + tiling.rows * (7.2 * tiling.width + 5.7 * tiling.ways());
    const double restarts = tiling.is_persistent() ? 0 : 1500 * static_cast<double>(rounds - 1);
    return std::max(block_k * std::max(multiply, load), memory) +
           static_cast<double>(rounds) * epilogue + restarts + 275 * tiling.width;
  }

  constexpr Tiling BestTiling() const {
    Tiling best;
    double least = std::numeric_limits<double>::infinity();
    for (const int tile_rows : kTileRows) {
      for (int width = Consumers(tile_rows); width > 0; --width) {
        for (int splits = 1; splits <= kMaxSplits; ++splits) {
          const Tiling tiling = {tile_rows, width, splits};
          const double time = Allows(tiling) ? Time(tiling) : least;
          if (time >= least) continue;
          best = tiling;
          least = time;
        }
      }
      if (tile_rows >= rows) break;
    }
    return best;
  }

  constexpr bool Allows(Tiling tiling) const {
    if (has_blocks && BitsOf(weight_type) == 8 && tiling.rows > kMaxRowsForStepSums) return false;
    return tiling.columns() % column_multiple == 0 &&
           (tiling.is_persistent() || Tiles(tiling) <= int64_t{4} * multiprocessors);
  }

  int64_t rows;
  int64_t columns;  // Of c.
  int64_t k;
  DataType weight_type;
  bool gated;
  bool has_blocks;  // Of scales, along K.
  int multiprocessors;
  int column_multiple = 1;  // Of a tile. It divides 192 or 256.
};

}  // namespace kernelwire::cuda::hopper::swap_ab
