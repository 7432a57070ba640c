#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/prefill_config.cuh"

namespace kernelwire::cuda::hopper {

// The producer warpgroup. Keys, values and queries each have a warp, so that none waits behind
// another's buffer. The keys' warp, which runs furthest ahead, also claims and announces the tiles.
template <typename Config>
class Producer {
 public:
  static constexpr int kFollowerWarps = 2;

  CUTE_DEVICE Producer(const Config::Arguments& arguments, Config::Shared& shared)
      : arguments_(arguments), params_(arguments.params), shared_(shared) {}

  CUTE_DEVICE void Run(int warp) {
    if (warp == 0) LoadKeys();
    if (warp == 1) LoadValues();
    if (warp == 2) LoadQueries();
  }

 private:
  using KvTile = Config::KvTile;

  // A tile is claimed only once the one before is loaded, so that blocks finish together.
  CUTE_DEVICE void LoadKeys() {
    typename Config::KvPipeline::Cursor at;
    const auto count = static_cast<uint32_t>(arguments_.schedule.size());
    for (uint32_t index = blockIdx.x;; index = Claim(count)) {
      uint64_t* announced = shared_.tile_pipeline.Acquire(tile_at_);
      Tile& tile = shared_.tiles[tile_at_.stage];
      if (Lane() == 0) tile = index < count ? arguments_.schedule.At(params_, index) : Tile{};
      __syncwarp();
      if (!tile.exists() && index < count) continue;  // An unused number: the slot is still free.

      if (Lane() == 0) Barrier::arrive(announced);
      if (!tile.exists()) return;  // Announced, it tells the other warps to stop.
      tile_at_.Advance();
      for (int block = 0; block < tile.blocks; ++block, at.Advance()) {
        const RowCoordinate from = Locate(params_.k, tile, block);
        LoadBlock(arguments_.k_map, from, shared_.k[at.stage], shared_.k_pipeline.Acquire(at));
      }
    }
  }

  CUTE_DEVICE void LoadValues() {
    typename Config::KvPipeline::Cursor at;
    uint32_t tails = 0;
    FollowTiles([&](const Tile& tile) {
      for (int block = 0; block < tile.blocks; ++block, at.Advance()) {
        const RowCoordinate from = Locate(params_.v, tile, block);
        const int keys = tile.sequence.kv_len - (tile.first_key + block * KvTile::kRows);
        KvTile& values = shared_.v[at.stage];
        uint64_t* full = shared_.v_pipeline.Acquire(at);
        if (keys >= KvTile::kRows || params_.sequences == nullptr) {
          LoadBlock(arguments_.v_map, from, values, full);
          continue;
        }
        // Rows past the sequence may hold NaN, which a weight of 0 would not cancel.
        LoadBlock(arguments_.v_map, from, values, &shared_.v_tail_loaded);
        Barrier::wait(&shared_.v_tail_loaded, tails++ % 2);
        values.ClearRowsFrom(keys, Lane());
        if (Lane() == 0) Barrier::arrive(full);
      }
    });
  }

  CUTE_DEVICE void LoadQueries() {
    using QTile = Config::QTile;
    typename Config::QPipeline::Cursor at;
    FollowTiles([&](const Tile& tile) {
      const auto rows_of = [&](int consumer) {
        return RowCoordinate{tile.sequence.q_begin + tile.first_row + consumer * QTile::kRows,
                             tile.head, params_.q.outer_stride != 0 ? tile.batch : 0};
      };
      if (Lane() < Config::kConsumers) QTile::Prefetch(arguments_.q_map, rows_of(Lane()));
      for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
        uint64_t* full = shared_.q_pipelines[consumer].Acquire(at);
        if (Lane() != 0) continue;
        Barrier::arrive_and_expect_tx(full, QTile::kBytes);
        shared_.q[consumer][at.stage].Load(arguments_.q_map, rows_of(consumer), 0, full);
      }
      at.Advance();
    });
  }

  CUTE_DEVICE uint32_t Claim(uint32_t count) {
    return gridDim.x + Uniform(Lane() == 0 ? atomicInc(arguments_.tiles_started, count - 1) : 0);
  }

  template <typename Visit>
  CUTE_DEVICE void FollowTiles(Visit visit) {
    for (;; tile_at_.Advance()) {
      shared_.tile_pipeline.Wait(tile_at_);
      const Tile& tile = shared_.tiles[tile_at_.stage];
      if (!tile.exists()) return;
      visit(tile);
      __syncwarp();
      shared_.tile_pipeline.Release(tile_at_.stage);
    }
  }

  // Where this lane's box of a block comes from. A block is one box, or a box for each piece of a
  // page. Pieces past the sequence come from outside the pool, as zeros.
  CUTE_DEVICE RowCoordinate Locate(const AttentionTensor& cache, const Tile& tile,
                                   int block) const {
    const int key = tile.first_key + block * KvTile::kRows + Lane() * arguments_.kv_box_rows;
    const int head = tile.head / (params_.q_heads / params_.kv_heads);
    if (params_.page_table == nullptr) {
      return {tile.sequence.kv_begin + key, head, cache.outer_stride != 0 ? tile.batch : 0};
    }
    if (key >= tile.sequence.kv_len) return {0, head, params_.pages};
    const int32_t* pages = params_.page_table + int64_t{tile.batch} * params_.max_pages;
    return {key % params_.kv_rows, head, pages[key / params_.kv_rows]};
  }

  CUTE_DEVICE void LoadBlock(const CUtensorMap& map, RowCoordinate from, KvTile& to,
                             uint64_t* barrier) const {
    if (Lane() == 0) Barrier::arrive_and_expect_tx(barrier, KvTile::kBytes);
    __syncwarp();
    const int first_row = Lane() * arguments_.kv_box_rows;
    if (first_row < KvTile::kRows) to.Load(map, from, first_row, barrier);
  }

  const Config::Arguments& arguments_;
  const AttentionParams& params_;
  Config::Shared& shared_;
  Config::TilePipeline::Cursor tile_at_;
};

}  // namespace kernelwire::cuda::hopper
