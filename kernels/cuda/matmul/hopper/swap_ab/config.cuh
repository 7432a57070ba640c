#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>
#include <type_traits>

#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/matmul/hopper/activate.cuh"
#include "kernels/cuda/matmul/hopper/linear.h"
#include "kernels/cuda/matmul/hopper/schedule.h"
#include "kernels/cuda/matmul/hopper/swap_ab/tiling.h"

namespace kernelwire::cuda::hopper::swap_ab {

// Each consumer warpgroup has one half of a tile: adjacent columns of the weights, or the same
// columns of the weights and of `up`.
inline constexpr int kHalfColumns = kWarpgroupRows;
inline constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
inline constexpr int kConsumerThreads = 2 * kWarpgroupThreads;
// Of the producer warpgroup. The last warp brings the rows of a.
inline constexpr int kWeightWarps = 3;
// One stage of a, and one batch of wgmma instructions.
inline constexpr int kStepK = kPanelBytes / sizeof(uint16_t);
inline constexpr int kLeastBlockK = 32;
// Of the accumulators in shared memory. The padding spreads a quad's rows over the banks.
inline constexpr int kPartialColumns = kTileColumns + 4;

static_assert(kTileColumns == 2 * kHalfColumns);

// The scale and the zero point of one block of a column, in a's type.
struct alignas(4) BlockFactors {
  uint16_t scale;
  uint16_t zero;  // See OffsetInt4.
};

template <DataType kRowType, DataType kStoredType, int kBlockRows>
struct Config {
  static constexpr DataType kType = kRowType;
  static constexpr DataType kWeightType = kStoredType;
  static constexpr int kRows = kBlockRows;
  static constexpr bool kIsQuantized = kWeightType != kType;
  static constexpr bool kHasBlocks = BitsOf(kWeightType) == 4;
  // A stage of weights is one panel of each column.
  static constexpr int kPanelK = kPanelBytes * 8 / BitsOf(kWeightType);
  static constexpr int kStepsPerPanel = kPanelK / kStepK;
  static constexpr int kMaxBlocksPerPanel = kPanelK / kLeastBlockK;

  static constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
  static constexpr int kBlocksPerMultiprocessor = BlocksPerMultiprocessor(kRows);
  static constexpr int kProducerRegisters = kBlocksPerMultiprocessor == 2 ? 48 : 56;
  static constexpr int kConsumerRegisters = kBlocksPerMultiprocessor == 2 ? 96 : 224;

  using RowStage = SharedTile<kRows, kPanelBytes>;
  struct CodeStage {
    SharedTile<kHalfColumns, kPanelBytes> halves[2];
  };
  // A thread's two columns, 8 apart, lie side by side.
  struct alignas(8) FactorPair {
    BlockFactors columns[2];
  };
  struct BlockStage : CodeStage {
    FactorPair factors[kMaxBlocksPerPanel][kTileColumns / 2];
  };
  using WeightStage = std::conditional_t<kHasBlocks, BlockStage, CodeStage>;

  static constexpr int kRingBytes = (kBlocksPerMultiprocessor == 2 ? 112 : 226) << 10;
  static constexpr int kRowStages =
      kIsQuantized ? std::min<int>(8, ((kRows <= 64 ? 32 : 160) << 10) / sizeof(RowStage))
                   : kRingBytes / (sizeof(RowStage) + sizeof(WeightStage));
  static constexpr int kWeightStages =
      (kRingBytes - kRowStages * sizeof(RowStage)) / sizeof(WeightStage);
  static_assert(kWeightStages >= kWeightWarps, "or a warp could mistake one lap for another");

  struct Rings {
    WeightStage weights[kWeightStages];
    RowStage rows[kRowStages];
  };
  using Partials = float[kRows][kPartialColumns];

  struct Shared {
    union {
      Rings rings;
      Partials partials;
    };
    Pipeline<kWeightStages> weight_pipeline;
    Pipeline<kRowStages> row_pipeline;
  };
};

struct Half {
  CUtensorMap values;
  Weights weights;
  int32_t first_column;  // Counted from the tile's.
};

struct Arguments {
  CUtensorMap a;
  Half halves[2];
  Rows residual;
  Rows c;
  Schedule schedule;
  int32_t splits;
  int32_t rows;
  int32_t columns;
  int32_t panels;
  int32_t block_shift;  // From an index along K to its block of scales.
  int32_t last_block;
  bool weights_are_constant;
  bool gated;
  FastActivation activation;

  CUTE_DEVICE bool scales_by_block() const { return last_block > 0; }
};

// What one block works on. A cluster is the splits of one tile.
struct Work {
  CUTE_DEVICE explicit Work(const Arguments& arguments)
      : Work(arguments, arguments.schedule[cute::cluster_id_in_grid().x],
             cute::block_rank_in_cluster()) {}

  int row;
  int column;
  int split;
  int first_panel;
  int panels;

 private:
  CUTE_DEVICE Work(const Arguments& arguments, Corner corner, uint32_t rank)
      : row(corner.row),
        column(corner.column),
        split(rank),
        first_panel(arguments.panels * rank / arguments.splits),
        panels(arguments.panels * (rank + 1) / arguments.splits - first_panel) {}
};

}  // namespace kernelwire::cuda::hopper::swap_ab
