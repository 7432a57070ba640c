#pragma once

#include "kernels/cuda/hopper/widen_word.cuh"
#include "kernels/cuda/matmul/hopper/linear.h"
#include "kernels/cuda/matmul/hopper/skinny/arguments.cuh"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda::hopper {

// The tensor cores add up the fragments of four neighbouring lanes, so only a block that covers all
// four can have its sum scaled.
template <DataType kRowType, DataType kStoredType, Scaling kScaled>
struct WeightFormat {
  static constexpr DataType kType = kRowType;
  static constexpr DataType kWeightType = kStoredType;
  static constexpr Scaling kScaling = kScaled;

  using Widener = WordWidener<kWeightType, kType>;
  // The vectors of a, of eight elements each, that meet one fragment.
  static constexpr int kVectors = Widener::kPairs;
};

// How a block's warps share a tile. Its halves make the left operand of mma.sync, whose right
// operand is a. The eight quads of a warp take eight columns of each half.
struct TileShape {
  // A lane has this many fragments, of this many columns of each half, in flight.
  int lane_fragments;
  int lane_columns;
  int blocks_per_multiprocessor;
};

template <TileShape kShape>
struct ShapeOf {
  static constexpr int kRows = kMaxSkinnyRows;
  static constexpr int kRowGroups = kRows / 8;
  static constexpr int kLaneFragments = kShape.lane_fragments;
  static constexpr int kLaneColumns = kShape.lane_columns;
  static constexpr int kWarps = 16;  // They share K.
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kBlocksPerMultiprocessor = kShape.blocks_per_multiprocessor;

  // What a warp covers with one load.
  static constexpr int kLoadColumns = 8;
  static constexpr int kLoadBytes = 4 * kFragmentBytes;

  static constexpr int kHalfColumns = kLaneColumns * kLoadColumns;
  static constexpr int kColumns = 2 * kHalfColumns;
  static_assert(kSplitPairsMultiple % kHalfColumns == 0 && kColumns <= kLeastSkinnyColumns);
  // The most tiles whose accumulators a block can keep.
  static constexpr int kMaxTiles = 128 / kColumns;
};

}  // namespace kernelwire::cuda::hopper
