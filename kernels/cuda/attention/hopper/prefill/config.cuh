#pragma once

#include <cuda.h>

#include <cstdint>
#include <type_traits>

#include "kernels/common/attention/params.h"
#include "kernels/cuda/attention/hopper/block_ring.cuh"
#include "kernels/cuda/attention/hopper/operand_maps.h"
#include "kernels/cuda/attention/hopper/prefill/output_accumulator.cuh"
#include "kernels/cuda/attention/hopper/schedule.h"
#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

// The shape of one instantiation of the prefill kernel.
struct Tiling {
  int head_dim;
  int consumers;  // Warpgroups, of 64 query rows each.
  int block_keys;
  int q_stages;
  int kv_stages;
  bool q_in_registers = false;
  bool general = false;  // Takes softcap, ALiBi, masks and dropout.
};

template <DataType kElementType, Tiling kTiling>
struct PrefillConfig {
  static constexpr DataType kType = kElementType;
  static constexpr bool kFp8 = kType == DataType::kFp8E4M3;
  static constexpr int kHeadDim = kTiling.head_dim;
  static constexpr int kConsumers = kTiling.consumers;
  static constexpr int kBlockKeys = kTiling.block_keys;
  static constexpr bool kQInRegisters = kTiling.q_in_registers;
  static constexpr bool kGeneral = kTiling.general;

  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

  using TileSchedule = Schedule<kConsumers * kWarpgroupRows, kBlockKeys>;
  using QTile = SharedTile<kWarpgroupRows, BytesOf(kType, kHeadDim)>;
  using KTile = SharedTile<kBlockKeys, BytesOf(kType, kHeadDim)>;
  using VTile = std::conditional_t<kFp8, SharedTile<kHeadDim, kPanelBytes>, KTile>;
  using Output = std::conditional_t<kFp8, CarriedAccumulator<kHeadDim, kCarriedKeys / kBlockKeys>,
                                    PlainAccumulator<kHeadDim>>;

  static constexpr int kTileStages = 4;
  using TilePipeline = Pipeline<kTileStages>;
  using QPipeline = Pipeline<kTiling.q_stages>;
  using KRing = BlockRing<KTile, kTiling.kv_stages>;
  using VRing = BlockRing<VTile, kTiling.kv_stages>;

  struct Arguments {
    CUtensorMap q_map;
    CacheMaps cache;
    AttentionParams params;
    TileSchedule schedule;
    // The tile scheduler's counter, of tiles beyond each block's first. It wraps to 0 with the
    // last.
    uint32_t* tiles_started;
  };

  struct Shared {
    QTile q[kConsumers][kTiling.q_stages];
    KRing k;
    VRing v;
    typename Output::Shared output[kConsumers];
    Tile tiles[kTileStages];
    TilePipeline tile_pipeline;
    QPipeline q_pipelines[kConsumers];
  };
};

}  // namespace kernelwire::cuda::hopper
