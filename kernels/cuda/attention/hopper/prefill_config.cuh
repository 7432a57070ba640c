#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/attention.h"
#include "kernels/cuda/attention/hopper/pipeline.cuh"
#include "kernels/cuda/attention/hopper/schedule.h"
#include "kernels/cuda/attention/hopper/shared_tile.cuh"
#include "kernels/cuda/attention/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

// The shape of one instantiation of the prefill kernel.
struct Tiling {
  int head_dim;
  int consumers;  // Warpgroups, of 64 query rows each.
  int block_keys;
  int q_stages;
  int kv_stages;
  bool q_in_registers = false;
  // Takes softcap, ALiBi, masks, dropout, a scale of K, and scales that are not positive.
  bool general = false;
};

// The plain tilings are those that measured fastest on an H100. The general ones keep code small.
inline constexpr Tiling kPlain64{
    .head_dim = 64, .consumers = 3, .block_keys = 128, .q_stages = 2, .kv_stages = 4};
inline constexpr Tiling kPlain128{.head_dim = 128,
                                  .consumers = 2,
                                  .block_keys = 128,
                                  .q_stages = 1,
                                  .kv_stages = 3,
                                  .q_in_registers = true};
inline constexpr Tiling kPlain256{
    .head_dim = 256, .consumers = 2, .block_keys = 64, .q_stages = 1, .kv_stages = 2};

constexpr Tiling GeneralTiling(int head_dim) {
  return {.head_dim = head_dim,
          .consumers = 2,
          .block_keys = head_dim <= 128 ? 64 : 32,
          .q_stages = 1,
          .kv_stages = 4,
          .general = true};
}

template <typename ElementType, Tiling kTiling>
struct PrefillConfig {
  using Element = ElementType;
  static constexpr int kHeadDim = kTiling.head_dim;
  static constexpr int kConsumers = kTiling.consumers;
  static constexpr int kBlockKeys = kTiling.block_keys;
  static constexpr bool kQInRegisters = kTiling.q_in_registers;
  static constexpr bool kGeneral = kTiling.general;

  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

  using TileSchedule = Schedule<kConsumers * kWarpgroupRows, kBlockKeys>;
  using QTile = SharedTile<kWarpgroupRows, kHeadDim>;
  using KvTile = SharedTile<kBlockKeys, kHeadDim>;

  static constexpr int kTileStages = 4;
  using TilePipeline = Pipeline<kTileStages>;
  using QPipeline = Pipeline<kTiling.q_stages>;
  using KvPipeline = Pipeline<kTiling.kv_stages>;

  struct Arguments {
    CUtensorMap q_map;
    CUtensorMap k_map;
    CUtensorMap v_map;
    AttentionParams params;
    TileSchedule schedule;
    uint32_t* tiles_started;  // Beyond each block's first. It wraps to 0 with the last.
    int32_t kv_box_rows;
    float scale_log2;  // params.scale * log2(e).
  };

  struct Shared {
    QTile q[kConsumers][kTiling.q_stages];
    KvTile k[kTiling.kv_stages];
    KvTile v[kTiling.kv_stages];
    Tile tiles[kTileStages];

    TilePipeline tile_pipeline;
    QPipeline q_pipelines[kConsumers];
    KvPipeline k_pipeline;
    KvPipeline v_pipeline;
    uint64_t v_tail_loaded;
  };
};

}  // namespace kernelwire::cuda::hopper
