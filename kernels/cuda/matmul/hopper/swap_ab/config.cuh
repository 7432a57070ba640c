#pragma once

#include <cuda.h>
#include <cutlass/fast_math.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/matmul/hopper/activate.cuh"
#include "kernels/cuda/matmul/hopper/linear.h"
#include "kernels/cuda/matmul/hopper/numbers.cuh"
#include "kernels/cuda/matmul/hopper/schedule.h"
#include "kernels/cuda/matmul/hopper/swap_ab/tiling.h"

namespace kernelwire::cuda::hopper::swap_ab {

static_assert(kConsumerColumns == kWarpgroupRows);

// What a consumer has of a row of c.
constexpr int StoreBytes(bool gated) { return (gated ? 1 : 2) * kConsumerColumns; }

// TMA's swizzle permutes the 16-byte units of a box's rows by the number of their 128-byte line.
CUTE_DEVICE uint32_t Swizzled(uint32_t byte, uint32_t row_bytes) {
  return byte ^ (byte / 128 * 16 & row_bytes - 1);
}

// A stage of the ring is one step along K: a RowTile of a, and then kColumnBytes of each column.
template <DataType kRowType, DataType kStoredType, int kBlockRows>
struct Config {
  static constexpr DataType kType = kRowType;
  static constexpr DataType kWeightType = kStoredType;
  static constexpr int kRows = kBlockRows;
  static constexpr bool kIsQuantized = kWeightType != kType;
  static constexpr int kStepK = StepK(kWeightType, kRows);
  static constexpr int kColumnBytes = BytesOf(kWeightType, kStepK);

  static constexpr bool kPermutesRows = PermutesRows(kWeightType, kRows);

  // The warpgroups are the consumers, the producer, and the one that permutes the rows.
  static constexpr int kConsumers = Consumers(kRows);
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
  static constexpr int kThreads = kConsumerThreads + (1 + kPermutesRows) * kWarpgroupThreads;
  static constexpr int kConsumerRegisters =
      kPermutesRows ? 104 : std::array{232, 160, 112}[kConsumers - 2];
  static constexpr int kProducerRegisters = 32;

  using RowTile = SharedTile<kRows, BytesOf(kType, kStepK)>;
};

// A tile's weights are two halves: adjacent ranges of columns, or the same range of the weights and
// of `up`.
struct Half {
  const uint8_t* values;
  uint32_t column_stride;  // In bytes.
  int32_t first_column;    // Counted from the tile's.
  Table scales, zero_points;
  Rows bias;
};

struct Arguments {
  CUtensorMap a_map;
  CUtensorMap weight_maps[2];
  CUtensorMap c_map;  // These two only with stores_by_tma.
  CUtensorMap residual_map;

  Tiling tiling;
  MatmulSchedule schedule;
  int32_t tiles;
  bool has_one_row_of_tiles;
  bool weights_are_constant;
  bool stores_by_tma;
  int32_t ways;
  int32_t steps;  // Along all of K.
  int32_t split_steps;
  int32_t stages;
  int32_t stage_bytes;
  int32_t epilogue_offset;  // Into the ring's memory.

  Half halves[2];
  int32_t block_shift;  // From an index along K to its block of scales.
  int32_t last_block;
  // Of one scale, or 0. They apply either block by block or to whole columns.
  uint32_t block_scale_bytes;
  uint32_t column_scale_bytes;

  bool gated;
  FastActivation activation;
  int32_t split_pairs;  // The first so many pairs of a head have their columns this far apart.
  cutlass::FastDivmod head_dim;
  int32_t row_shift;  // From a thread to its first row in the epilogue.
  Linear linear;
};

// A block takes split blockIdx.x of tile blockIdx.y, and if persistent of every gridDim.y-th after.
template <typename Visit>
CUTE_DEVICE void ForEachTile(const Arguments& arguments, Visit visit) {
  int tile = blockIdx.y;
#pragma unroll 1
  do {
    // With few rows, the schedule's divisions would noticeably delay the first load.
    Corner corner = {0, tile * arguments.schedule.tile_columns()};
    if (!arguments.has_one_row_of_tiles) [[unlikely]]
      corner = arguments.schedule[tile];
    visit(corner);
    tile += gridDim.y;
  } while (tile < arguments.tiles);
}

// The steps of this block's split.
struct StepRange {
  CUTE_DEVICE explicit StepRange(const Arguments& arguments)
      : begin(blockIdx.x * arguments.split_steps),
        end(min(begin + arguments.split_steps, arguments.steps)) {}

  int begin;
  int end;
};

// A consumer warp's share of each tile: two groups of eight columns, of which each quad has one
// each. They are a gate and its `up`, or else neighbours.
struct Share {
  CUTE_DEVICE Share(const Arguments& arguments, int warp) {
    const int way_warps = arguments.tiling.width * kWarpgroupWarps;
    way = (warp >= way_warps) + (warp >= 2 * way_warps) + (warp >= 3 * way_warps);
    is_idle = way >= arguments.ways;
    first_index = (warp - way * way_warps) * (arguments.gated ? 8 : 16);
    distance = arguments.gated ? arguments.tiling.columns() / 2 : 8;
  }

  int way;
  bool is_idle;
  int first_index;  // Of the first group in the tile.
  int distance;     // From there to the second.
};

// The first columns of a warp's groups. Group i takes its factors from half i. Those past the last
// repeat it.
struct WarpColumns {
  CUTE_DEVICE WarpColumns(const Arguments& arguments, Corner tile, Share share) {
    const int first = tile.column + share.first_index;
    for (int i = 0; i < 2; ++i)
      groups[i] = min(first + (arguments.gated ? 0 : 8 * i), arguments.linear.columns - 8);
  }

  CUTE_DEVICE uint32_t OfLane(int group) const { return groups[group] + Lane() / 4; }

  uint32_t groups[2];
};

}  // namespace kernelwire::cuda::hopper::swap_ab
