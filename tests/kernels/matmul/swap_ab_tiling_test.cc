#include <cstdint>
#include <utility>

#include "gtest/gtest.h"
#include "kernels/cuda/matmul/hopper/swap_ab/tiling.h"

namespace kernelwire::cuda::hopper::swap_ab {
namespace {

Product Int4(int64_t rows, int64_t columns, int64_t k) {
  return {.rows = rows,
          .columns = columns,
          .k = k,
          .weight_type = DataType::kInt4,
          .block_k = 128,
          .multiprocessors = 132};
}

TEST(SwapAbTiling, SplitsKOnlyWhereTilesAreFew) {
  EXPECT_TRUE(Int4(32, 28672, 4096).BestTiling().has_one_part());
  EXPECT_GT(Int4(32, 4096, 14336).BestTiling().ways(), 1);
  EXPECT_GT(Int4(32, 4096, 14336).BestTiling().splits, 1);
}

TEST(SwapAbTiling, GivesEverySplitAStep) {
  for (int64_t k = 32; k < 4096; k += 32) {
    const Product product = Int4(20, 8, k);
    const Tiling tiling = product.BestTiling();
    const int64_t split_k = product.Steps(tiling) * StepK(DataType::kInt4, tiling.rows);
    EXPECT_LT((tiling.splits - 1) * split_k, k) << k;
  }
}

TEST(SwapAbTiling, GrowsItsTilesWithTheRows) {
  for (const int rows : kTileRows) EXPECT_EQ(Int4(rows, 28672, 4096).BestTiling().rows, rows);
}

TEST(SwapAbTiling, Reads16BitWeightsOnce) {
  for (const int rows : {16, 24, 64}) {
    for (const auto [columns, k] : {std::pair{6144, 4096}, {28672, 4096}, {4096, 14336}}) {
      Product product = Int4(rows, columns, k);
      product.weight_type = DataType::kBFloat16;
      EXPECT_GE(product.BestTiling().rows, rows) << columns << " x " << k;
    }
  }
}

TEST(SwapAbTiling, TakesTilesOf192RowsOnlyToSavePadding) {
  EXPECT_EQ(Int4(180, 24008, 4096).BestTiling().rows, 192);
  EXPECT_NE(Int4(4096, 18944, 3584).BestTiling().rows, 192);
}

TEST(SwapAbTiling, KeepsHeadsWhole) {
  for (const int head_dim : {32, 96, 128, 192, 256}) {
    for (const int64_t columns : {768, 6144, 768000}) {
      Product product = Int4(100, columns, 4096);
      product.has_heads = true;
      product.column_multiple = head_dim;
      const int tile_columns = product.BestTiling().columns();
      EXPECT_GT(tile_columns, 0);
      EXPECT_EQ(tile_columns % head_dim, 0) << head_dim << " of " << columns;
    }
  }
}

}  // namespace
}  // namespace kernelwire::cuda::hopper::swap_ab
