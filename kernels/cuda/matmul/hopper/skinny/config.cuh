#pragma once

#include <cutlass/fast_math.h>

#include <cstdint>
#include <cute/config.hpp>

#include "kernels/cuda/matmul/hopper/linear.h"
#include "kernels/cuda/matmul/hopper/numbers.cuh"

namespace kernelwire::cuda::hopper {

// What a lane loads at once, all of one column.
inline constexpr int kFragmentBytes = 16;

// The tensor cores add up the fragments of four neighbouring lanes, so only a block that covers all
// four can have its sum scaled.
template <DataType kRowType, DataType kStoredType, Scaling kScaled>
struct WeightFormat {
  static constexpr DataType kType = kRowType;
  static constexpr DataType kWeightType = kStoredType;
  static constexpr Scaling kScaling = kScaled;
  // The vectors of a, of eight elements each, that meet one fragment.
  static constexpr int kVectors = 16 / BitsOf(kStoredType);
};

// How a block's warps share a tile. A tile is two halves of kHalfColumns consecutive columns, which
// one thread can then finish together: a gate and its `up`, or the two that RoPE mixes. The halves
// make the left operand of mma.sync, whose right operand is a.
//
// With many rows, the eight quads of a warp take eight columns of each half. With one, they take
// consecutive parts of the same column, each with its own part of a, and the accumulators are on
// the product's diagonal: a tile can then be so small that the GPU reads the weights almost in
// order.
struct TileShape {
  bool one_row;
  // A lane has this many fragments, of this many columns of each half, in flight.
  int lane_fragments;
  int lane_columns;
  // So many warps share K of the same columns, and a block has so many sets of those.
  int warps_along_k;
  int warp_sets;
  int blocks_per_multiprocessor;
};

template <TileShape kShape>
struct ShapeOf {
  static constexpr bool kOneRow = kShape.one_row;
  static constexpr int kRows = kOneRow ? 1 : kMaxSkinnyRows;
  static constexpr int kRowGroups = CeilDiv(kRows, 8);
  static constexpr int kLaneFragments = kShape.lane_fragments;
  static constexpr int kLaneColumns = kShape.lane_columns;
  static constexpr int kWarpsAlongK = kShape.warps_along_k;
  static constexpr int kThreads = kShape.warp_sets * kWarpsAlongK * 32;
  static constexpr int kBlocksPerMultiprocessor = kShape.blocks_per_multiprocessor;

  // What a warp covers with one load.
  static constexpr int kLanesAlongK = kOneRow ? 32 : 4;
  static constexpr int kLoadColumns = 32 / kLanesAlongK;
  static constexpr int kLoadBytes = kLanesAlongK * kFragmentBytes;

  static constexpr int kWarpColumns = kLaneColumns * kLoadColumns;
  static constexpr int kHalfColumns = kShape.warp_sets * kWarpColumns;
  static constexpr int kColumns = 2 * kHalfColumns;
  static_assert(kSplitPairsMultiple % kHalfColumns == 0 && kColumns <= kLeastSkinnyColumns);
  // The most tiles whose accumulators a block can keep.
  static constexpr int kMaxTiles = (kOneRow ? 512 : 128) / kColumns;
};

// The first columns of a tile's halves.
struct TileColumns {
  int first[2];
  bool paired;  // Whether the halves belong together, and not neighbouring columns.
};

struct Half {
  Table values, scales, zero_points;
};

// What the host has worked out, so that a block has little to do before its first load.
struct SkinnyArguments {
  template <int kHalfColumns>
  CUTE_DEVICE TileColumns ColumnsOf(int tile) const {
    const int pair = tile * kHalfColumns;
    if (gated) {
      const int first = min(pair, last_column + 1 - kHalfColumns);
      return {{first, first}, true};
    }
    if (split_pairs != 0) {
      const int in_head = head_pairs.rem(pair);
      if (in_head < split_pairs)
        return {{2 * pair - in_head, 2 * pair - in_head + split_pairs}, true};
    }
    // The last tile overlaps the one before, and writes the same numbers again.
    const int first = min(2 * pair, last_column + 1 - 2 * kHalfColumns);
    return {{first, first + kHalfColumns}, false};
  }

  bool gated;
  bool weights_are_constant;
  int32_t tiles;
  int32_t last_column;
  int32_t column_bytes;
  int32_t split_pairs;  // The first so many pairs of a head have their columns this far apart.
  cutlass::FastDivmod head_pairs;
  int32_t scale_shift;  // From a byte of a column to its block of scales.
  DataType scale_type;
  Half halves[2];
  Linear linear;
};

}  // namespace kernelwire::cuda::hopper
