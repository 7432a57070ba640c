#pragma once

// A strip is eight columns of one expert's weights, and a step is 128 bytes of each. A tile is the
// strips behind eight results: a gate's and its `up`'s, or else one for each slot. A block takes
// adjacent tiles, and its warps share all their steps evenly.

#include <cstdint>

#include "kernels/cuda/matmul/grouped/hopper/experts.h"
#include "kernels/cuda/matmul/grouped/hopper/factor_table.cuh"
#include "kernels/cuda/matmul/grouped/hopper/interleave.cuh"
#include "kernels/cuda/matmul/grouped/hopper/top_experts.cuh"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda::hopper::grouped::gemv {

inline constexpr int kWarps = 16;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kStripColumns = 8;
inline constexpr int kMaxStrips = kThreads / kStripColumns;
// A fragment is the 16 bytes of a column that one lane loads at once.
inline constexpr int kStepFragments = 8;

template <DataType kRowType, DataType kStoredType>
struct Format {
  static constexpr DataType kType = kRowType;
  static constexpr DataType kWeightType = kStoredType;
  static constexpr int kBits = BitsOf(kWeightType);
  static constexpr bool kIsQuantized = kWeightType != kType;
  static constexpr bool kIsMx = kWeightType == DataType::kFp4E2M1;
  static constexpr bool kIsInteger =
      kWeightType == DataType::kInt4 || kWeightType == DataType::kInt8;
  // The weights stay 2^kTinyExponent times too small, and the activations make up for it.
  static constexpr bool kIsTiny = kIsMx && kType == DataType::kBFloat16;

  static constexpr int kFragmentUnits = 16 / kBits;  // Of activations.
  static constexpr int kStepUnits = kStepFragments * kFragmentUnits;
  static constexpr int kStages = kIsInteger ? 3 : kIsQuantized ? 4 : 5;  // Of a warp's ring.
};

struct Arguments {
  TopExperts top;  // Without logits, the ids and weights are read instead.
  const void* ids;
  DataType id_type;
  int64_t id_stride;
  Rows weights;
  FaultSink faults;
  int32_t experts;
  int32_t slots;

  Rows a;
  int32_t rows;  // 1, or one for each slot.
  int32_t k;
  RowNorm norm;

  const uint4* b;
  int64_t expert_stride;  // In fragments, like the next.
  int64_t column_stride;
  int32_t fragments;  // Of a column.
  int32_t steps;      // Of a strip.
  FactorTable scales;
  FactorTable zero_points;
  Rows bias;  // A row for each expert.
  int64_t bias_column_stride;
  bool starts_early;

  bool gated;
  SwishGate gate;
  Rows residual;
  Rows c;
  int32_t columns;        // Of c.
  int32_t block_tiles;    // At the least.
  int32_t longer_blocks;  // The first ones, which have one more.
  int32_t tile_strips;
};

struct Strip {
  int32_t slot;
  int32_t column;  // Its first, among the expert's.
};

// A warp's steps, and where they begin.
struct Share {
  int strip;
  int step;
  int steps;
};

// The steps of a block's strips, one strip after the other, and each warp's share of them.
struct Schedule {
  CUTE_DEVICE explicit Schedule(const Arguments& arguments)
      : first_tile(blockIdx.x * arguments.block_tiles +
                   min(static_cast<int>(blockIdx.x), arguments.longer_blocks)),
        strips((arguments.block_tiles + (blockIdx.x < arguments.longer_blocks ? 1 : 0)) *
               arguments.tile_strips),
        warp_steps(CeilDiv(strips * arguments.steps, kWarps)) {}

  CUTE_DEVICE Share ShareOf(const Arguments& arguments, int warp) const {
    const int first = warp * warp_steps;
    return {.strip = first / arguments.steps,
            .step = first % arguments.steps,
            .steps = min(warp_steps, strips * arguments.steps - first)};
  }

  CUTE_DEVICE Strip StripAt(const Arguments& arguments, uint32_t index) const {
    const int tile = first_tile + index / arguments.tile_strips;
    const int part = index % arguments.tile_strips;
    if (!arguments.gated) return {.slot = part, .column = tile * kStripColumns};
    const uint32_t slot_tiles = arguments.columns / kStripColumns;
    return {
        .slot = static_cast<int>(tile / slot_tiles),
        .column = static_cast<int>(tile % slot_tiles) * kStripColumns + part * arguments.columns};
  }

  int first_tile;
  int strips;
  int warp_steps;
};

struct Shared {
  Strip strips[kMaxStrips];
  Choice choices[ExpertGemv::kMaxSlots];
  // Of the steps that a warp has in a strip, at the sum of their numbers: no two pairs share one.
  float partial_sums[kMaxStrips + kWarps][kStripColumns];
  float terms[kMaxStrips][kStripColumns];
};

// It has the rings, and then the activations.
CUTE_DEVICE uint4* DynamicMemory() {
  extern __shared__ __align__(128) uint4 memory[];
  return memory;
}

CUTE_DEVICE uint4 LoadShared(uint32_t address) {
  uint4 unit;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(unit.x), "=r"(unit.y), "=r"(unit.z), "=r"(unit.w)
               : "r"(address)
               : "memory");
  return unit;
}

}  // namespace kernelwire::cuda::hopper::grouped::gemv
