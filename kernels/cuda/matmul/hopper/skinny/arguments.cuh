#pragma once

// What the skinny kernel and the GEMV kernel share. Both cut the columns into tiles of two halves,
// which one thread can then finish together: a gate and its `up`, or the two that RoPE mixes.

#include <cutlass/fast_math.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cute/config.hpp>

#include "kernels/cuda/matmul/hopper/linear.h"
#include "kernels/cuda/matmul/hopper/numbers.cuh"

namespace kernelwire::cuda::hopper {

// What a lane loads at once, all of one column.
inline constexpr int kFragmentBytes = 16;

// Block b takes tiles b, b + gridDim.x and so on, one in each round.
CUTE_DEVICE int TileOf(int round) { return static_cast<int>(blockIdx.x + round * gridDim.x); }

// The first columns of a tile's halves.
struct TileColumns {
  int first[2];
  bool paired;  // Whether the halves belong together, and not neighbouring columns.
};

// What one thread finishes. With a gate, both are the same column, in the weights and in `up`.
struct ColumnPair {
  int columns[2];
  int places[2];  // Among the tile's columns.
};

struct Half {
  static Half Of(const Weights& weights, DataType type) {
    const auto stride = static_cast<uint32_t>(BytesOf(type, weights.column_stride));
    return {.values = {static_cast<const uint8_t*>(weights.values), stride},
            .scales = Table::Of(weights.scale),
            .zero_points = Table::Of(weights.zero_point)};
  }

  Table values, scales, zero_points;
};

// What the host has worked out, so that a block has little to do before its first load.
struct SkinnyArguments {
  static SkinnyArguments Of(Linear linear, int half_columns) {
    const bool gated = linear.up.values != nullptr;
    if (!gated) linear.up = linear.weights;
    const DataType type = linear.weight_type;
    const auto block_bytes = static_cast<uint32_t>(BytesOf(type, linear.block_k));
    return {.gated = gated,
            .weights_are_constant = linear.weights_are_constant,
            .tiles = CeilDiv(linear.columns, (gated ? 1 : 2) * half_columns),
            .last_column = linear.columns - 1,
            .column_bytes = static_cast<int32_t>(BytesOf(type, linear.k)),
            .split_pairs = linear.rotation.interleaved ? 0 : linear.rotation.pairs,
            .head_pairs = std::max(linear.head_dim / 2, 1),
            .scale_shift = linear.block_k == linear.k ? 31 : std::countr_zero(block_bytes),
            .scale_type = linear.weights.scale.type,
            .halves = {Half::Of(linear.weights, type), Half::Of(linear.up, type)},
            .linear = linear};
  }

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

  // A tile has kHalfColumns of them.
  template <int kHalfColumns>
  CUTE_DEVICE ColumnPair PairOf(int tile, int number) const {
    const auto [first, paired] = ColumnsOf<kHalfColumns>(tile);
    if (paired) return {{first[0] + number, first[1] + number}, {number, number + kHalfColumns}};
    return {{first[0] + 2 * number, first[0] + 2 * number + 1}, {2 * number, 2 * number + 1}};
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
