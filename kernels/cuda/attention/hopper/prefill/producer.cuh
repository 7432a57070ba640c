#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/prefill/config.cuh"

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
  // A tile is claimed only once the one before is loaded, so that blocks finish together.
  CUTE_DEVICE void LoadKeys() {
    BlockLoader loader(params_, arguments_.cache.k, arguments_.cache.box_rows, shared_.k);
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
      loader.Load(params_.k, RunOf(tile));
    }
  }

  CUTE_DEVICE void LoadValues() {
    BlockLoader loader(params_, arguments_.cache.v, arguments_.cache.box_rows, shared_.v);
    FollowTiles([&](const Tile& tile) {
      if constexpr (Config::kFp8) {
        loader.LoadTransposedValues(RunOf(tile), Config::kBlockKeys);
      } else {
        loader.LoadValues(RunOf(tile));
      }
    });
  }

  CUTE_DEVICE void LoadQueries() {
    using QTile = Config::QTile;
    typename Config::QPipeline::Cursor at;
    FollowTiles([&](const Tile& tile) {
      const auto rows_of = [&](int consumer) {
        return Coordinate{tile.sequence.q_begin + tile.first_row + consumer * QTile::kRows,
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
    for (;;) {
      shared_.tile_pipeline.Wait(tile_at_);
      const Tile& tile = shared_.tiles[tile_at_.stage];
      if (!tile.exists()) return;
      visit(tile);
      __syncwarp();
      shared_.tile_pipeline.Release(tile_at_);
    }
  }

  CUTE_DEVICE KeyBlocks RunOf(const Tile& tile) const {
    return {.batch = tile.batch,
            .kv_head = tile.head / (params_.q_heads / params_.kv_heads),
            .kv_begin = tile.sequence.kv_begin,
            .kv_len = tile.sequence.kv_len,
            .first_key = tile.first_key,
            .blocks = tile.blocks};
  }

  const Config::Arguments& arguments_;
  const AttentionParams& params_;
  Config::Shared& shared_;
  Config::TilePipeline::Cursor tile_at_;
};

}  // namespace kernelwire::cuda::hopper
