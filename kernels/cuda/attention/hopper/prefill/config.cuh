#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/attention/hopper/block_ring.cuh"
#include "kernels/cuda/attention/hopper/epilogue.cuh"
#include "kernels/cuda/attention/hopper/operand_maps.h"
#include "kernels/cuda/attention/hopper/prefill/mask_panel.cuh"
#include "kernels/cuda/attention/hopper/prefill/mask_pass.h"
#include "kernels/cuda/attention/hopper/prefill/split_kv.h"
#include "kernels/cuda/attention/hopper/prefill/tile_scheduler.cuh"
#include "kernels/cuda/attention/hopper/prefill/tiling.h"
#include "kernels/cuda/attention/hopper/schedule.h"
#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

// A member that an instantiation has no use for. Only those of different types all take no room.
template <int kTag>
struct Absent {};
template <bool kPresent, typename Member, int kTag>
using MemberIf = std::conditional_t<kPresent, Member, Absent<kTag>>;

// kQueryType is that of q x k. With E4M3, p x v is in float16.
template <DataType kQueryType, Tiling kTiling>
struct PrefillConfig {
  static constexpr DataType kType = kQueryType;
  static constexpr bool kFp8 = kType == DataType::kFp8E4M3;
  static constexpr DataType kValueType = kFp8 ? DataType::kFloat16 : kType;
  static constexpr bool kFp8Cache = kTiling.fp8_stages > 0;

  static constexpr int kHeadDim = kTiling.head_dim;
  static constexpr int kValueDim = kTiling.v_head_dim;
  static constexpr int kConsumers = kTiling.consumers;
  static constexpr int kBlockKeys = kTiling.block_keys;
  static constexpr int kQStages = kTiling.q_stages;
  static constexpr int kBlocksPerSm = kTiling.blocks_per_sm;
  static constexpr bool kQInRegisters = kTiling.q_in_registers;
  static constexpr bool kGeneral = kTiling.general;
  static constexpr bool kPingPong = kConsumers > 1;
  // Wider heads leave no room in shared memory.
  static constexpr bool kStagesOutput = kValueDim == 64;

  // The producer, and maybe the widener, come first. They give their spare registers away.
  static constexpr int kFirstConsumer = kFp8Cache ? 2 : 1;
  static constexpr int kWarpgroups = kFirstConsumer + kConsumers;
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kRegisters = 65536 / kBlocksPerSm / kThreads / 8 * 8 * kWarpgroups;
  static constexpr int kProducerRegisters = kConsumers * kBlocksPerSm == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters =
      (kRegisters - kFirstConsumer * kProducerRegisters) / kConsumers / 8 * 8;

  using TileSchedule = Schedule<kConsumers * kWarpgroupRows, kBlockKeys>;
  using QTile = SharedTile<kWarpgroupRows, BytesOf(kType, kHeadDim)>;
  using KRing = BlockRing<SharedTile<kBlockKeys, BytesOf(kType, kHeadDim)>, kTiling.kv_stages>;
  using VRing = BlockRing<SharedTile<kBlockKeys, 2 * kValueDim>, kTiling.kv_stages>;
  template <int kColumns>
  using Fp8Ring = BlockRing<SharedTile<kBlockKeys, RoundUp(kColumns, kPanelBytes)>,
                            std::max(kTiling.fp8_stages, 1)>;

  // A lone consumer has short tiles, so the producer has to run more of them ahead.
  static constexpr int kTileStages = kConsumers == 1 ? 8 : 4;
  using TilePipeline = Pipeline<kTileStages>;
  using QPipeline = Pipeline<kTiling.q_stages>;

  struct Arguments {
    CUtensorMap q_map;
    CUtensorMap o_map;
    CUtensorMap mask_map;
    CacheMaps cache;
    AttentionParams params;          // With split-KV, its o is the partial rows.
    AttentionTensor partial_states;  // Absent without.
    SequenceCheck check;             // For the block that reports bad sequences, if it has a batch.
    TileScheduler<TileSchedule>::Arguments scheduler;
    float softcap;        // In single precision, which is quicker to test.
    bool caps_or_biases;  // Spares the other calls a branch in each block.
    // How many consumer warps one TMA box of q serves: all of a warpgroup, or one.
    int32_t q_box_warps;
    MaskBox mask_box;
  };

  struct Shared {
    // Where TMA puts the keys and the values.
    CUTE_DEVICE auto& loaded_k() {
      if constexpr (kFp8Cache) {
        return fp8_k;
      } else {
        return k;
      }
    }
    CUTE_DEVICE auto& loaded_v() {
      if constexpr (kFp8Cache) {
        return fp8_v;
      } else {
        return v;
      }
    }

    QTile q[kConsumers][kTiling.q_stages];
    KRing k;
    VRing v;
    [[no_unique_address]] MemberIf<kFp8Cache, Fp8Ring<kHeadDim>, 0> fp8_k;
    [[no_unique_address]] MemberIf<kFp8Cache, Fp8Ring<kValueDim>, 1> fp8_v;
    [[no_unique_address]] MemberIf<kGeneral, MaskStage<kBlockKeys>[kConsumers][kMaskStages], 2>
        mask;
    [[no_unique_address]] MemberIf<kStagesOutput, OutputBuffer[kConsumerWarps], 3> output;
    Tile tiles[kTileStages];
    WarpTile warp_tiles[kTileStages][kConsumerWarps];
    uint64_t dropout_key;  // Written before the first tile is announced.
    TilePipeline tile_pipeline;
    QPipeline q_pipelines[kConsumers];
    MaskPipeline mask_pipelines[kConsumers];
  };
  static_assert(BlocksThatFit(sizeof(Shared)) >= kBlocksPerSm);

  // Calls visit(tile, its warp tiles) for each tile that the scheduler announces. For a whole warp.
  template <typename Visit>
  CUTE_DEVICE static void FollowTiles(Shared& shared, Visit visit) {
    for (typename TilePipeline::Cursor at;;) {
      shared.tile_pipeline.Wait(at);
      if (!shared.tiles[at.stage].exists()) return;
      visit(shared.tiles[at.stage], shared.warp_tiles[at.stage]);
      __syncwarp();
      shared.tile_pipeline.Release(at);
    }
  }
};

}  // namespace kernelwire::cuda::hopper
