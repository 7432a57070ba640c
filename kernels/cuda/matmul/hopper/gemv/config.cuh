#pragma once

#include <cstdint>
#include <cute/config.hpp>

#include "kernels/cuda/hopper/widen_word.cuh"
#include "kernels/cuda/matmul/hopper/skinny/arguments.cuh"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda::hopper::gemv {

inline constexpr int kMaxWarps = 16;

// A tile is two halves of columns, which are the upper and lower rows of mma.sync's left operand.
inline constexpr int kHalfColumns = 8;
inline constexpr int kColumns = 2 * kHalfColumns;
inline constexpr int kMaxRounds = 16;  // The tiles of one block.

// A warp takes a tile a slice at a time. A quad has one column of each half, and each of its lanes
// four adjacent fragments of those.
inline constexpr int kLaneFragments = 4;
inline constexpr int kSliceFragments = 4 * kLaneFragments;
inline constexpr int kSliceBytes = kSliceFragments * kFragmentBytes;

// With small blocks, a lane's fragments differ in their scales and zero points.
template <DataType kRowType, DataType kStoredType, bool kSmallBlocks = false, bool kZeros = false>
struct Config {
  static constexpr DataType kType = kRowType;
  static constexpr DataType kWeightType = kStoredType;
  static constexpr bool kIsQuantized = kWeightType != kType;
  static constexpr bool kHasZeroPoints = kZeros;
  static constexpr int kLaneBlocks = kSmallBlocks ? kLaneFragments : 1;
  // More warps have more bytes in flight, but those delay the row, and so the widening.
  static constexpr int kWarps = kIsQuantized ? 12 : kMaxWarps;
  static constexpr int kThreads = kWarps * kWarpSize;

  using Widener = WordWidener<kWeightType, kType>;
  // The vectors of a, of eight elements each, that meet one fragment.
  static constexpr int kVectors = Widener::kPairs;
};

// One of a block's slices. The warps take them in turn, so that together they read in address
// order.
struct Cursor {
  uint32_t round;
  uint32_t slice;
};

struct Arguments {
  SkinnyArguments layer;
  bool starts_early;  // Whether the weights are fetched before the earlier kernels have ended.
  // Whether the rings are filled before the row is ready, or just begun. The row queues behind
  // them, which costs time where widening is what takes longest.
  bool fills_rings;
  bool tables_end_with_words;  // If not, a copy of a whole word could read past one.
  uint32_t scale_bytes;        // Of one.
  uint32_t slices;             // Of a tile.
  Cursor first[kMaxWarps];
  Cursor step;           // From one of a warp's slices to its next.
  int32_t tiles_offset;  // Into the shared memory.
};

}  // namespace kernelwire::cuda::hopper::gemv
