#pragma once

// The loop over one tile of c, which plain and grouped matmuls share.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "kernels/common/matmul.h"
#include "kernels/cpu/matmul/gemm.h"
#include "kernels/cpu/matmul/tile_reader.h"
#include "kernels/cpu/workers.h"

namespace kernelwire::cpu {

struct TileShape {
  // With few rows the time goes into reading b, so tiles are long where its memory is contiguous.
  static TileShape For(int64_t m, const TensorRef& b) {
    constexpr int64_t kFewRows = 16;
    if (m > kFewRows) return {.rows = 256, .columns = 256, .k = 512};
    if (b.stride(-1) == 1) return {.rows = kFewRows, .columns = 384, .k = 128};
    return {.rows = kFewRows, .columns = 32, .k = 2048};
  }

  // How many tiles of the product of m rows and b are worth handing to another thread.
  int64_t TilesPerChunk(int64_t m, const TensorRef& b) const {
    constexpr int64_t kMinProductsPerChunk = 1 << 17;
    const int64_t products = std::min(m, rows) * std::min(b.dim(-1), columns) * b.dim(-2);
    return kMinProductsPerChunk / std::max<int64_t>(products, 256);
  }

  int64_t rows;
  int64_t columns;
  int64_t k;
};

template <typename Number>
class TileMultiplier {
 public:
  TileMultiplier(DataType b_type, DataType accumulator_type, int64_t tile_k, const Workers& workers)
      : workers_(workers), tile_k_(tile_k), b_tiles_(b_type, accumulator_type) {}

  // read_a(inner) gives a range of K of the tile's rows, as a GemmInput. The results go to
  // write(row of the tile, column of b, fragment).
  template <typename ReadA, typename Write>
  void Run(int64_t rows, ReadA read_a, const ScaledMatrix& b, Range columns, Write write) {
    const int64_t k = b.values.rows.size;
    const int64_t stride = RoundUp(columns.count, kFragmentSize);
    accumulators_.assign(rows * stride, 0);
    for (int64_t done = 0; done < k; done += tile_k_) {
      if (workers_.stopped()) return;
      const Range inner(done, tile_k_, k);
      Gemm(GemmArgs<Number>{.m = rows,
                            .n = columns.count,
                            .k = inner.count,
                            .a = read_a(inner),
                            .b = b_tiles_.Read(b, inner, columns),
                            .c = accumulators_.data(),
                            .c_row_stride = stride,
                            .accumulate = true});
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns.count; column += kFragmentSize) {
        Fragment<Number> fragment;
        std::memcpy(&fragment, &accumulators_[row * stride + column], sizeof(fragment));
        write(row, columns.begin + column, fragment);
      }
    }
  }

 private:
  const Workers& workers_;
  int64_t tile_k_;
  TileReader<Number> b_tiles_;
  std::vector<Number> accumulators_;
};

}  // namespace kernelwire::cpu
