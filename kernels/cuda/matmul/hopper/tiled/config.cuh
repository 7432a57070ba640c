#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/matmul/hopper/activate.cuh"
#include "kernels/cuda/matmul/hopper/schedule.h"
#include "kernels/cuda/matmul/hopper/tiled/shapes.h"

namespace kernelwire::cuda::hopper::tiled {

inline constexpr int kWarpRows = kWarpgroupRows / kWarpgroupWarps;
// The residual comes in, and c goes out, a panel at a time.
inline constexpr int kPanelColumns = kPanelBytes / sizeof(uint16_t);
using StoreBuffer = SharedTile<kWarpRows, kPanelBytes>;

template <Shape kShape>
struct Config {
  static constexpr int kBlockRows = kShape.rows;
  static constexpr int kConsumers = kBlockRows / kWarpgroupRows;  // Warpgroups.
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kClusterBlocks = kShape.cluster_blocks;
  static constexpr int kStages = kShape.stages;

  // The columns of a tile's accumulators come in two halves: neighbouring columns of the weights,
  // or the same columns of the weights and of `up`. In a cluster, each block fetches one half for
  // both.
  static constexpr int kSumColumns = kShape.columns;
  static constexpr int kHalfColumns = kSumColumns / 2;
  static constexpr bool kCanGate = kHalfColumns >= kPanelColumns;
  using Accumulators = Accumulator<kSumColumns>;

  // The widest accumulators need the registers that the producer does without, and only a whole
  // warpgroup can give those up.
  static constexpr bool kMovesRegisters = kSumColumns > 128;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = 232;
  static constexpr int kThreads =
      kConsumers * kWarpgroupThreads + (kMovesRegisters ? kWarpgroupThreads : kWarpSize);

  // One panel of K. After a tile's last, `rows` brings the panels of its residual.
  struct Stage {
    SharedTile<kWarpgroupRows, kPanelBytes> rows[kConsumers];
    SharedTile<kSumColumns, kPanelBytes> weights;
  };
  using Cursor = typename Pipeline<kStages>::Cursor;

  struct Shared {
    Stage stages[kStages];
    StoreBuffer store_buffers[kConsumerWarps][2];
    Pipeline<kStages> pipeline;
  };
  static constexpr int kBlocksPerMultiprocessor = BlocksThatFit(sizeof(Shared));
};

struct Half {
  CUtensorMap weights;
  const uint16_t* bias;
  int32_t first_column;  // Counted from the tile's.
};

struct Arguments {
  CUtensorMap a;
  CUtensorMap residual;
  CUtensorMap c;
  Half halves[2];
  MatmulSchedule schedule;
  int32_t columns;
  int32_t k_panels;
  bool weights_are_constant;
  bool gated;
  bool has_residual;
  FastActivation activation;
};

}  // namespace kernelwire::cuda::hopper::tiled
