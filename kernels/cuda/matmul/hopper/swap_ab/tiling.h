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
inline constexpr std::array kTileRows = {8, 16, 32, 64, 128, 192, 256};
inline constexpr int kMaxSplits = 4;  // The splits of a tile form a cluster.
// Taller tiles have no registers for a second set of accumulators.
inline constexpr int kMaxRowsForStepSums = 64;
// The rows that TMA stores at once, and so the fewest of a tile that it stores.
inline constexpr int kStoreRows = 64;

// Warpgroups. The accumulators of the tallest tiles leave registers for fewer.
constexpr int Consumers(int tile_rows) { return tile_rows <= 128 ? 4 : tile_rows <= 192 ? 3 : 2; }

// The K of one stage of the ring.
constexpr int StepK(DataType weight_type, int tile_rows) {
  const int bits = BitsOf(weight_type);
  return bits == 16 || tile_rows > (bits == 8 ? 64 : 128) ? 64 : 128;
}

// Whether the rows are put in the order in which the weights widen fastest.
constexpr bool PermutesRows(DataType weight_type, int tile_rows) {
  return BitsOf(weight_type) == 4 && tile_rows <= 32;
}

struct Tiling {
  // Consumers that have the same columns take the steps along K in turn. Each way needs two stages,
  // and the ring holds few tall ones.
  constexpr int ways() const { return std::min(Consumers(rows) / width, rows < 128 ? 4 : 2); }
  KW_HOST_DEVICE constexpr int columns() const { return width * kConsumerColumns; }
  // Whether one consumer has all of K for its columns.
  constexpr bool has_one_part() const { return ways() == 1 && splits == 1; }

  int rows = 0;
  int width = 0;   // In consumers.
  int splits = 0;  // Of K, between blocks.
};

struct Product {
  constexpr bool HasSmallBlocks() const { return block_k != 0 && block_k < 128; }
  constexpr bool HasByteBlocks() const { return block_k != 0 && BitsOf(weight_type) == 8; }

  constexpr int64_t Steps(Tiling tiling) const {
    return CeilDiv(CeilDiv(k, StepK(weight_type, tiling.rows)), tiling.splits);
  }
  constexpr int64_t Tiles(Tiling tiling) const {
    return CeilDiv(rows, tiling.rows) * CeilDiv(columns, tiling.columns() / (gated ? 2 : 1));
  }

  constexpr bool StoresByTma(Tiling tiling) const {
    return tiling.has_one_part() && tiling.rows >= kStoreRows && !has_heads;
  }
  // Whether a block can go on to another tile. Only short tiles' sums fit beside the ring.
  constexpr bool IsPersistent(Tiling tiling) const {
    return tiling.has_one_part() && (tiling.rows <= 64 || StoresByTma(tiling));
  }

  // In nanoseconds, roughly. The constants are fitted to an H200.
  constexpr double Time(Tiling tiling) const {
    // Clusters of more than two leave some multiprocessors of each GPC idle.
    const int usable = tiling.splits <= 2 ? multiprocessors : multiprocessors * 9 / 11;
    const int64_t rounds = CeilDiv(Tiles(tiling), std::max(usable / tiling.splits, 1));
    const auto worker_k =
        static_cast<double>(rounds * Steps(tiling) * StepK(weight_type, tiling.rows));
    const double block = worker_k * std::max(MultiplyTime(tiling), LoadTime(tiling));
    const double memory =
        static_cast<double>(BytesOf(weight_type, columns * k)) * (gated ? 2 : 1) / 4300;
    const double restarts = IsPersistent(tiling) ? 0 : 1500 * static_cast<double>(rounds - 1);
    return std::max(block, memory) + 0.1 * std::min(block, memory) +
           static_cast<double>(rounds) * EpilogueTime(tiling) + restarts + 140 * tiling.width;
  }

  // A block's time for each unit of K. It is bound by its instructions, by the tensor cores, or by
  // how long each step keeps one consumer waiting.
  constexpr double MultiplyTime(Tiling tiling) const {
    const double widen = WidenTime(tiling);
    const double permute = PermutesRows(weight_type, tiling.rows) ? 0.012 * tiling.rows : 0;
    const bool stalls_on_scales =
        HasSmallBlocks() && (has_zero_points || StepK(weight_type, tiling.rows) > 64);
    const double latency = 1.5 + 3 * widen + (stalls_on_scales ? 0.032 : 0.02) * tiling.rows;
    return std::max({tiling.width * (widen + 0.013 * tiling.rows) + permute,
                     tiling.width * 0.018 * tiling.rows, latency / tiling.ways()});
  }

  // A consumer's time for each unit of K.
  constexpr double WidenTime(Tiling tiling) const {
    if (IsHalf(weight_type)) return 0;
    if (HasByteBlocks() && tiling.rows > kMaxRowsForStepSums) return 1.8;
    const bool has_many_scales = HasSmallBlocks() || HasByteBlocks();
    return (PermutesRows(weight_type, tiling.rows) ? 0.6 : 0.95) +
           (IsInteger(weight_type) ? 0 : 0.3) + (has_many_scales ? 0.2 : 0) +
           (has_zero_points ? 0.5 : 0);
  }

  // A block's time for each unit of K. Weights come from beyond L2, and so more slowly.
  constexpr double LoadTime(Tiling tiling) const {
    const auto tile_rows = static_cast<double>(std::min<int64_t>(rows, tiling.rows));
    const double tile_bytes = tiling.columns() * BitsOf(weight_type) / 8.0;
    return std::max((tile_bytes + 2 * tile_rows) / 130, tile_bytes / 60);
  }

  constexpr double EpilogueTime(Tiling tiling) const {
    if (StoresByTma(tiling)) return 1100 + 6.4 * tiling.rows;
    const double cluster = tiling.splits > 1 ? 300 * tiling.splits - 200 : 0;
    return 800 + tiling.rows * tiling.width * (8 + 2.2 * tiling.ways()) + cluster;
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
    // They are slower than tiles of 256, unless those would multiply more padding.
    if (tiling.rows == 192 && RoundUp(rows, 192) >= RoundUp(rows, 256)) return false;
    return tiling.columns() % column_multiple == 0 &&
           (IsPersistent(tiling) || Tiles(tiling) <= int64_t{4} * multiprocessors);
  }

  int64_t rows;
  int64_t columns;  // Of c.
  int64_t k;
  DataType weight_type;
  bool gated = false;
  int32_t block_k = 0;  // Of the scales, if they vary along K.
  bool has_zero_points = false;
  bool has_heads = false;  // RoPE or cache appends.
  int multiprocessors;
  int column_multiple = 1;  // Of a tile. It divides 192 or 256.
};

}  // namespace kernelwire::cuda::hopper::swap_ab
