// The tiles that an H100 takes for the sizes in tests/kernels/matmul/test_tiled.py.

#include <cstdint>

#include "gtest/gtest.h"
#include "kernels/cuda/matmul/hopper/tiled/shapes.h"

namespace kernelwire::cuda::hopper::tiled {
namespace {

Shape ShapeOf(int64_t rows, int64_t columns, bool gated = false) {
  return Product{.rows = rows, .columns = columns, .gated = gated, .multiprocessors = 132}
      .BestShape();
}

TEST(TiledShapesTest, TilesGrowWithTheProduct) {
  EXPECT_EQ(ShapeOf(17, 8), kTiny);
  EXPECT_EQ(ShapeOf(65, 72), kTiny);
  EXPECT_EQ(ShapeOf(705, 776), kSmall);
  EXPECT_EQ(ShapeOf(1400, 2056), kSmall);
  EXPECT_EQ(ShapeOf(2400, 1544), kMedium);
  EXPECT_EQ(ShapeOf(8400, 264), kLarge);
}

TEST(TiledShapesTest, AGateNeedsAPanelInEachHalf) {
  EXPECT_EQ(ShapeOf(200, 48, /*gated=*/true), kSmall);
  EXPECT_EQ(ShapeOf(1400, 1032, /*gated=*/true), kSmall);
  EXPECT_EQ(ShapeOf(2400, 776, /*gated=*/true), kMedium);
  EXPECT_EQ(ShapeOf(129, 8328, /*gated=*/true), kLarge);
}

}  // namespace
}  // namespace kernelwire::cuda::hopper::tiled
