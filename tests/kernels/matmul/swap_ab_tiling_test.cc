#include <cstdint>

#include "gtest/gtest.h"
#include "kernels/cuda/matmul/hopper/swap_ab/tiling.h"

namespace kernelwire::cuda::hopper::swap_ab {
namespace {

Product Int4(int64_t rows, int64_t columns, int64_t k) {
  return {rows, columns, k, DataType::kInt4, /*gated=*/false, /*multiprocessors=*/132};
}

TEST(SwapAbTiling, SplitsKOnlyWhereTilesAreFew) {
  EXPECT_EQ(Int4(32, 28672, 4096).BestTiling().splits, 1);
  EXPECT_GT(Int4(32, 4096, 14336).BestTiling().splits, 1);
}

TEST(SwapAbTiling, GivesEverySplitAPanel) {
  for (int64_t k = 32; k < 4096; k += 32) {
    EXPECT_LE(Int4(20, 8, k).BestTiling().splits, CeilDiv(k, 256)) << k;
  }
}

TEST(SwapAbTiling, GrowsItsTilesWithTheRowsUpToALimit) {
  for (const int rows : kTileRows) EXPECT_EQ(Int4(rows, 28672, 4096).BestTiling().rows, rows);
  EXPECT_EQ(Int4(4096, 28672, 4096).BestTiling(/*max_tile_rows=*/64).rows, 64);
}

}  // namespace
}  // namespace kernelwire::cuda::hopper::swap_ab
