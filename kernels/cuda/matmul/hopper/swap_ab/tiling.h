#pragma once

// The swap-AB kernel's tiles, and how a product is cut into them.

#include <array>
#include <cstdint>
#include <limits>

#include "base/data_type.h"
#include "base/portable.h"
#include "kernels/cuda/hopper/tensor_map.h"

namespace kernelwire::cuda::hopper::swap_ab {

inline constexpr int kTileColumns = 128;  // Of accumulators. A gate has two for each column of c.
inline constexpr std::array kTileRows = {16, 32, 64, 128, 256};
// The splits of a tile form a cluster, so there are at most 8.
inline constexpr std::array kSplits = {1, 2, 3, 4, 5, 6, 8};

constexpr int BlocksPerMultiprocessor(int tile_rows) { return tile_rows <= 64 ? 2 : 1; }

struct Tiling {
  int rows = 0;
  int splits = 0;  // Of K.
};

struct Product {
  // A stage of the weights is one panel of each column.
  constexpr int64_t Panels() const { return CeilDiv(BytesOf(weight_type, k), kPanelBytes); }

  // In nanoseconds, roughly. The constants are fitted to an H100 and an H200.
  constexpr double Time(Tiling tiling) const {
    const int64_t blocks = CeilDiv(rows, tiling.rows) *
                           CeilDiv(columns, gated ? kTileColumns / 2 : kTileColumns) *
                           tiling.splits;
    // Large clusters leave some multiprocessors of each GPC idle.
    const int usable = tiling.splits <= 2 ? multiprocessors : multiprocessors * 11 / 15;
    const auto rounds = static_cast<double>(CeilDiv(blocks, usable));
    const double steps_per_panel = 16.0 / BitsOf(weight_type);
    const double steps = static_cast<double>(CeilDiv(Panels(), tiling.splits)) * steps_per_panel;
    const double start_and_end = 3100 + tiling.rows * (tiling.splits > 1 ? 18 : 11.4);
    const double overlap = rounds > 1 && BlocksPerMultiprocessor(tiling.rows) > 1 ? 0.875 : 1;
    return (steps * (240 + 1.6 * tiling.rows) + start_and_end) * rounds * overlap;
  }

  constexpr Tiling BestTiling(int max_tile_rows = kTileRows.back()) const {
    Tiling best;
    double least = std::numeric_limits<double>::infinity();
    for (const int tile_rows : kTileRows) {
      for (const int splits : kSplits) {
        const double time = Time({tile_rows, splits});
        if (tile_rows > max_tile_rows || splits > Panels() || time >= least) continue;
        best = {tile_rows, splits};
        least = time;
      }
    }
    return best;
  }

  int64_t rows;
  int64_t columns;  // Of c.
  int64_t k;
  DataType weight_type;
  bool gated;
  int multiprocessors;
};

}  // namespace kernelwire::cuda::hopper::swap_ab
