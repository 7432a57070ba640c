#pragma once

#include <cstdint>

#include "kernels/common/attention/dropout.h"
#include "kernels/cuda/attention/hopper/prefill/config.cuh"

namespace kernelwire::cuda::hopper {

// The producer warpgroup. Keys, values, queries and the mask each have a warp, so that none waits
// behind another's buffer. The keys' warp, which runs furthest ahead, also announces the tiles.
template <typename Config>
class Producer {
 public:
  static constexpr int kFollowerWarps = Config::kGeneral ? 3 : 2;

  CUTE_DEVICE Producer(const Config::Arguments& arguments, Config::Shared& shared)
      : arguments_(arguments), params_(arguments.params), shared_(shared) {}

  CUTE_DEVICE void Run(int warp) {
    if (warp == 0) LoadKeys();
    if (warp == 1) LoadValues();
    if (warp == 2) LoadQueries();
    if constexpr (Config::kGeneral) {
      if (warp == 3) LoadMask();
    }
  }

 private:
  // A tile is claimed only once the one before is loaded, so that blocks finish together.
  CUTE_DEVICE void LoadKeys() {
    if (Config::kGeneral && params_.dropout > 0 && Lane() == 0) {
      shared_.dropout_key = Dropout::PhiloxKeyOf(params_);
    }
    BlockLoader loader(params_, arguments_.cache.k, arguments_.cache.box_rows, shared_.loaded_k());
    TileScheduler<typename Config::TileSchedule> scheduler(arguments_.scheduler, params_);
    int32_t claim = scheduler.FirstClaim();
    for (typename Config::TilePipeline::Cursor at;; at.Advance()) {
      uint64_t* announced = shared_.tile_pipeline.Acquire(at);
      Tile& tile = shared_.tiles[at.stage];
      scheduler.Redeem(claim, tile, shared_.warp_tiles[at.stage]);
      if (Lane() == 0) Barrier::arrive(announced);
      if (!tile.exists()) return scheduler.End();  // Announced, it tells the other warps to stop.

      loader.template Load</*kOnlyWgmmaReads=*/!Config::kFp8Cache>(params_.k, KeyBlocksOf(tile));
      claim = scheduler.Claim();
    }
  }

  CUTE_DEVICE void LoadValues() {
    BlockLoader loader(params_, arguments_.cache.v, arguments_.cache.box_rows, shared_.loaded_v());
    Config::FollowTiles(shared_, [&](const Tile& tile, const WarpTile*) {
      if constexpr (Config::kFp8Cache) {
        loader.Load(params_.v, KeyBlocksOf(tile));
      } else {
        loader.LoadValues(KeyBlocksOf(tile));
      }
    });
  }

  CUTE_DEVICE void LoadQueries() {
    using QTile = Config::QTile;
    const bool starts_box = StartsBox(arguments_.q_box_warps);
    bool is_first = true;
    typename Config::QPipeline::Cursor at;
    Config::FollowTiles(shared_, [&](const Tile& tile, const WarpTile* warp_tiles) {
      const WarpTile own = warp_tiles[Lane() % Config::kConsumerWarps];
      const Coordinate from{tile.sequence.q_begin + own.first_row, own.head,
                            params_.q.outer_stride != 0 ? tile.batch : 0};
      // A lone stage is free only just before it is needed. The first tile has nothing to wait for.
      if (Config::kQStages == 1 && !is_first && Lane() < Config::kConsumerWarps && starts_box) {
        QTile::Prefetch(arguments_.q_map, from);
      }
      is_first = false;
      for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
        uint64_t* full = Expect(shared_.q_pipelines[consumer].Acquire(at), QTile::kBytes);
        if (!starts_box || !LoadsFor(consumer)) continue;
        shared_.q[consumer][at.stage].Load(arguments_.q_map, from, OwnRow(), full);
      }
      at.Advance();
    });
  }

  CUTE_DEVICE void LoadMask() {
    const AttentionTensor& mask = params_.mask;
    const int element_bytes = BitsOf(mask.type) / 8;
    constexpr int kStageBytes = MaskStageRowBytes(Config::kBlockKeys);
    const int panels = element_bytes == 1 ? 1 : kStageBytes / kPanelBytes;
    const int box_warps = arguments_.mask_box.warps;
    const int rows = kWarpgroupWarps / box_warps * arguments_.mask_box.rows;
    const int bytes = panels * rows * kPanelBytes;
    MaskPipeline::Cursor at;
    Config::FollowTiles(shared_, [&](const Tile& tile, const WarpTile* warp_tiles) {
      if (!mask.present()) return;
      const WarpTile own = warp_tiles[Lane() % Config::kConsumerWarps];
      Coordinate from{mask.row_stride != 0 ? own.first_row : 0,
                      mask.head_stride != 0 ? own.head : 0,
                      mask.outer_stride != 0 ? tile.batch : 0};
      const int stride = min(Config::kBlockKeys * element_bytes, kStageBytes);
      const int end = (tile.first_key + tile.blocks * Config::kBlockKeys) * element_bytes;
#pragma unroll 1
      for (int byte = tile.first_key * element_bytes; byte < end; byte += stride, at.Advance()) {
#pragma unroll 1
        for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
          uint64_t* full = Expect(shared_.mask_pipelines[consumer].Acquire(at), bytes);
          if (!StartsBox(box_warps) || !LoadsFor(consumer)) continue;
#pragma unroll 1
          for (int panel = 0; panel < panels; ++panel) {
            from.byte = mask.last_stride != 0 ? byte + panel * kPanelBytes : 0;
            shared_.mask[consumer][at.stage][panel].Load(arguments_.mask_map, from, OwnRow(), full);
          }
        }
      }
    });
  }

  // For the queries and the mask, lane i copies the box that starts at consumer warp i, if any.
  CUTE_DEVICE static bool StartsBox(int box_warps) { return (Lane() & (box_warps - 1)) == 0; }
  CUTE_DEVICE static bool LoadsFor(int consumer) { return Lane() / kWarpgroupWarps == consumer; }
  CUTE_DEVICE static int OwnRow() { return Lane() % kWarpgroupWarps * kWarpRows; }

  CUTE_DEVICE static uint64_t* Expect(uint64_t* full, int bytes) {
    if (Lane() == 0) Barrier::arrive_and_expect_tx(full, bytes);
    __syncwarp();
    return full;
  }

  CUTE_DEVICE static KeyBlocks KeyBlocksOf(const Tile& tile) {
    return {.batch = tile.batch,
            .kv_head = tile.kv_head,
            .kv_begin = tile.sequence.kv_begin,
            .kv_len = tile.sequence.kv_len,
            .first_key = tile.first_key,
            .blocks = tile.blocks};
  }

  const Config::Arguments& arguments_;
  const AttentionParams& params_;
  Config::Shared& shared_;
};

}  // namespace kernelwire::cuda::hopper
