// The order in which the Hopper prefill kernel takes its tiles.

#include <cstdint>
#include <map>
#include <random>
#include <tuple>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cuda/attention/hopper/schedule.h"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kTileRows = 192;
constexpr int kBlockKeys = 128;
using TestSchedule = Schedule<kTileRows, kBlockKeys>;

AttentionParams Causal(int batch, int rows) {
  return {.batch = batch,
          .q_heads = 6,
          .kv_heads = 3,
          .head_dim = 64,
          .v_head_dim = 64,
          .q_rows = rows,
          .kv_rows = rows,
          .max_kv_len = rows,
          .k = {.type = DataType::kFloat16},
          .uniform = {.q_len = rows, .q_rows = rows, .kv_len = rows},
          .window_right = 0};
}

void ExpectEachRowOnceWithItsKeys(const AttentionParams& params, int64_t section_bytes) {
  std::map<std::tuple<int, int, int>, int> visits;
  const TestSchedule schedule(params, section_bytes);
  for (int index = 0; index < schedule.size(); ++index) {
    const Tile tile = schedule.At(params, index);
    for (int row = tile.first_row; tile.exists() && row < tile.first_row + kTileRows; ++row) {
      if (!tile.Writes(row)) continue;
      ASSERT_EQ(++(visits[{tile.batch, tile.head, row}]), 1);
      ASSERT_EQ(tile.first_key, 0);
      ASSERT_GT(tile.blocks * kBlockKeys, row);
    }
  }
  EXPECT_EQ(visits.size(), params.q_heads * params.q_rows * (params.ragged_q ? 1 : params.batch));
}

TEST(HopperSchedule, CoversAPaddedBatch) {
  for (const int rows : {1, 64, 191, 192, 193, 700}) {
    for (const int64_t section_bytes : {1, 400'000, 1 << 30}) {
      ExpectEachRowOnceWithItsKeys(Causal(/*batch=*/3, rows), section_bytes);
    }
  }
}

TEST(HopperSchedule, CoversARaggedBatch) {
  std::mt19937 random(5);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 20; ++round) {
    std::vector<Sequence> sequences(1 + random() % 6);
    int tokens = 0;
    for (Sequence& sequence : sequences) {
      const auto rows =
          static_cast<int>(random() % 3 == 0 ? random() % 2 * kTileRows : random() % 400);
      sequence = {.q_begin = tokens, .q_len = rows, .q_rows = rows, .kv_len = rows};
      tokens += rows;
    }
    AttentionParams params = Causal(static_cast<int>(sequences.size()), tokens);
    params.ragged_q = true;
    params.sequences = sequences.data();
    ExpectEachRowOnceWithItsKeys(params, /*section_bytes=*/150'000);
  }
}

TEST(HopperSchedule, StartsTheLongestTilesOfASectionFirst) {
  const AttentionParams params = Causal(/*batch=*/1, /*rows=*/2000);
  const TestSchedule schedule(params, /*section_bytes=*/1 << 30);
  for (int index = 1; index < schedule.size(); ++index) {
    EXPECT_LE(schedule.At(params, index).blocks, schedule.At(params, index - 1).blocks);
  }
}

TEST(HopperSchedule, SkipsTheBlocksThatAWindowHides) {
  AttentionParams params = Causal(/*batch=*/1, /*rows=*/16320);
  params.window_left = 1023;
  const Tile last = TestSchedule(params, /*section_bytes=*/1).At(params, 0);
  EXPECT_EQ(last.first_row, 16128);
  EXPECT_EQ(last.first_key, 15104);
  EXPECT_EQ(last.blocks, 10);
}

}  // namespace
}  // namespace kernelwire::cuda::hopper
