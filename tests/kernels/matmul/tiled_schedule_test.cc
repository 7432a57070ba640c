// The order in which the tiled Hopper matmul takes its tiles.

#include <set>
#include <utility>

#include "gtest/gtest.h"
#include "kernels/cuda/matmul/hopper/schedule.h"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kTileRows = 256;
constexpr int kTileColumns = 128;
using Corners = std::multiset<std::pair<int, int>>;

Corners Scheduled(const MatmulSchedule& schedule, int tiles) {
  Corners corners;
  for (int tile = 0; tile < tiles; ++tile) {
    corners.emplace(schedule[tile].row, schedule[tile].column);
  }
  return corners;
}

Corners Covering(int rows, int columns) {
  Corners corners;
  for (int row = 0; row < rows; row += kTileRows) {
    for (int column = 0; column < columns; column += kTileColumns) corners.emplace(row, column);
  }
  return corners;
}

TEST(TiledSchedule, TakesEachTileOnce) {
  for (const int rows : {1, 256, 257, 2048, 2049, 5000}) {
    for (const int columns : {8, 128, 136, 3000}) {
      const MatmulSchedule schedule(rows, columns, kTileRows, kTileColumns);
      EXPECT_EQ(Scheduled(schedule, schedule.size()), Covering(rows, columns))
          << rows << " x " << columns;
    }
  }
}

TEST(TiledSchedule, RunsASquareOfTilesAtOnce) {
  const MatmulSchedule schedule(8192, 8192, kTileRows, kTileColumns);
  EXPECT_EQ(Scheduled(schedule, 64), Covering(8 * kTileRows, 8 * kTileColumns));
}

TEST(TiledSchedule, LeavesOutWorkersThatWouldSaveNoRound) {
  const auto workers = [](int tiles) {
    return MatmulSchedule(1, tiles * kTileColumns, kTileRows, kTileColumns).Workers(66);
  };
  EXPECT_EQ(workers(1), 1);
  EXPECT_EQ(workers(66), 66);
  EXPECT_EQ(workers(67), 34);
  EXPECT_EQ(workers(1792), 64);
}

}  // namespace
}  // namespace kernelwire::cuda::hopper
