// The order in which the Hopper prefill kernel takes its tiles.

#include <cstddef>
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

AttentionParams Causal(int batch, int rows, int group = 1) {
  return {.batch = batch,
          .q_heads = 3 * group,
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

std::vector<Tile> TilesOf(const AttentionParams& params, const TestSchedule& schedule) {
  std::vector<Tile> tiles;
  if (TestSchedule::IsEven(params)) {
    for (int index = 0; index < schedule.MostTiles(params); ++index) {
      tiles.push_back(schedule.At(params, index));
    }
  } else {
    for (int batch = 0; batch < params.batch; ++batch) {
      const Sequence sequence = params.sequence(batch);
      for (int index = 0; index < schedule.TilesOf(params, sequence); ++index) {
        tiles.push_back(schedule.At(params, batch, sequence, index));
      }
    }
  }
  for (Tile& tile : tiles) schedule.Fill(params, params.sequence(tile.batch), tile);
  return tiles;
}

void ExpectEachRowOnceWithItsKeys(const AttentionParams& params, int64_t section_bytes) {
  std::map<std::tuple<int, int, int>, int> visits;
  const TestSchedule schedule(params, section_bytes);
  const std::vector<Tile> tiles = TilesOf(params, schedule);
  EXPECT_LE(tiles.size(), schedule.MostTiles(params));
  for (const Tile& tile : tiles) {
    for (int warp = 0; warp < TestSchedule::kWarps; ++warp) {
      const auto [head, first_row] = schedule.WarpTileOf(tile, warp);
      ASSERT_EQ(head / (params.q_heads / params.kv_heads), tile.kv_head);
      for (int row = first_row; row < first_row + kWarpRows; ++row) {
        if (!tile.Writes(row)) continue;
        ASSERT_EQ(++(visits[{tile.batch, head, row}]), 1);
        ASSERT_EQ(tile.first_key, 0);
        ASSERT_GT(tile.blocks * kBlockKeys, row);
      }
    }
  }
  EXPECT_EQ(visits.size(), params.q_heads * params.q_rows * (params.ragged_q ? 1 : params.batch));
}

TEST(HopperSchedule, CoversAPaddedBatch) {
  for (const int rows : {1, 64, 191, 192, 193, 700}) {
    for (const int64_t section_bytes : {1, 400'000, 1 << 30}) {
      for (const int group : {1, 2, 7}) {
        ExpectEachRowOnceWithItsKeys(Causal(/*batch=*/3, rows, group), section_bytes);
      }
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
    AttentionParams params = Causal(static_cast<int>(sequences.size()), tokens, 1 + round % 5);
    params.ragged_q = true;
    params.sequences = sequences.data();
    ExpectEachRowOnceWithItsKeys(params, /*section_bytes=*/150'000);
  }
}

TEST(HopperSchedule, PacksTheQueryHeadsOfAKvHeadIntoOneTile) {
  const AttentionParams params = Causal(/*batch=*/1, /*rows=*/32, /*group=*/6);
  EXPECT_EQ(TestSchedule(params, /*section_bytes=*/1).MostTiles(params), params.kv_heads);
}

TEST(HopperSchedule, HasNoTilesForSequencesWithTooFewQueries) {
  AttentionParams params = Causal(/*batch=*/2, /*rows=*/200);
  const std::vector<Sequence> sequences = {{.q_len = 8, .q_rows = 200, .kv_len = 200},
                                           {.q_len = 9, .q_rows = 200, .kv_len = 200}};
  params.sequences = sequences.data();
  params.least_queries = 9;
  const std::vector<Tile> tiles = TilesOf(params, TestSchedule(params, /*section_bytes=*/1));
  EXPECT_EQ(tiles.size(), 2 * params.kv_heads);
  for (const Tile& tile : tiles) EXPECT_EQ(tile.batch, 1);
}

TEST(HopperSchedule, StartsTheLongestTilesOfASectionFirst) {
  const AttentionParams params = Causal(/*batch=*/1, /*rows=*/2000);
  const std::vector<Tile> tiles = TilesOf(params, TestSchedule(params, /*section_bytes=*/1 << 30));
  for (size_t i = 1; i < tiles.size(); ++i) EXPECT_LE(tiles[i].blocks, tiles[i - 1].blocks);
}

TEST(HopperSchedule, SplitsGiveEachBlockOfKeysToOneTile) {
  const AttentionParams params = Causal(/*batch=*/2, /*rows=*/700);
  const auto visits = [&](int splits) {
    const TestSchedule schedule(params, /*section_bytes=*/1, splits);
    std::map<std::tuple<int, int, int, int>, int> counts;
    for (Tile tile : TilesOf(params, schedule)) {
      schedule.Split(tile);
      for (int block = 0; block < tile.blocks && tile.sequence.q_len > 0; ++block) {
        ++counts[{tile.batch, tile.kv_head, tile.first_warp_tile,
                  tile.first_key + block * kBlockKeys}];
      }
    }
    return counts;
  };
  for (const int splits : {2, 3, 7}) EXPECT_EQ(visits(splits), visits(1));
}

TEST(HopperSchedule, SkipsTheBlocksThatAWindowHides) {
  AttentionParams params = Causal(/*batch=*/1, /*rows=*/16320);
  params.window_left = 1023;
  const TestSchedule schedule(params, /*section_bytes=*/1);
  const Tile last = TilesOf(params, schedule).front();
  EXPECT_EQ(schedule.WarpTileOf(last, 0).first_row, 16128);
  EXPECT_EQ(last.first_key, 15104);
  EXPECT_EQ(last.blocks, 10);
}

}  // namespace
}  // namespace kernelwire::cuda::hopper
