#pragma once

#include <algorithm>
#include <cstdint>

#include "base/portable.h"

namespace kernelwire::cuda::hopper {

// Where a tile starts in c.
struct Corner {
  int32_t row;
  int32_t column;
};

// Numbers the tiles of c down each column of a band of rows, and then band by band. Those that run
// at once thus cover a square, which needs the fewest rows and weights from beyond L2.
class MatmulSchedule {
 public:
  static constexpr int kBandTiles = 8;

  MatmulSchedule(int32_t rows, int32_t columns, int32_t tile_rows, int32_t tile_columns)
      : tile_rows_(tile_rows),
        tile_columns_(tile_columns),
        down_(static_cast<int32_t>(CeilDiv(rows, tile_rows))),
        across_(static_cast<int32_t>(CeilDiv(columns, tile_columns))) {}

  KW_HOST_DEVICE int32_t size() const { return down_ * across_; }
  KW_HOST_DEVICE int32_t tile_columns() const { return tile_columns_; }

  KW_HOST_DEVICE Corner operator[](int32_t tile) const {
    const int32_t top = tile / (kBandTiles * across_) * kBandTiles;
    const int32_t height = std::min(down_ - top, int32_t{kBandTiles});
    const int32_t in_band = tile - top * across_;
    return {(top + in_band % height) * tile_rows_, in_band / height * tile_columns_};
  }

  // The fewest workers that need no more rounds than all would. The rest would only draw power.
  int32_t Workers(int32_t available) const {
    return static_cast<int32_t>(CeilDiv(size(), CeilDiv(size(), available)));
  }

 private:
  int32_t tile_rows_;
  int32_t tile_columns_;
  int32_t down_;
  int32_t across_;
};

}  // namespace kernelwire::cuda::hopper
