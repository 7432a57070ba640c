#pragma once

// What the GEMV kernels of linear layers and of experts have in common. docs/matmul-kernels.md
// explains them.
//
// A strip is eight columns of weights, as four pairs, and a step is the next kStepBytes of each. A
// block takes adjacent strips. Its workers share all their steps evenly, and each of its finishers
// takes one pair through the epilogue.

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cstdint>
#include <cute/config.hpp>

#include "kernels/cuda/hopper/widen_word.cuh"
#include "kernels/cuda/matmul/hopper/linear.h"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda::hopper::gemv {

inline constexpr int kStripColumns = 8;
inline constexpr int kStripPairs = kStripColumns / 2;
inline constexpr int kMaxStrips = 32;  // Of a block.

inline constexpr int kWorkerWarps = 8;
inline constexpr int kWorkers = kWorkerWarps * kWarpSize;
inline constexpr int kFinishers = kMaxStrips * kStripPairs;
inline constexpr int kThreads = kWorkers + kFinishers;

// Of a ring that fills while the kernel before still runs.
inline constexpr int kEarlyStages = 4;

// A fragment is 16 bytes of a column. A quad has a column, and each of its lanes gets the sums of
// a chunk, which is four adjacent fragments.
inline constexpr int kFragmentBytes = 16;
inline constexpr int kChunkFragments = 4;
inline constexpr int kChunkBytes = kChunkFragments * kFragmentBytes;

// With small blocks, every 32 weights of a chunk may have a scale and a zero point of their own.
template <DataType kRowType, DataType kStoredType, bool kSmallBlocks = false>
struct Format {
  static constexpr DataType kType = kRowType;
  static constexpr DataType kWeightType = kStoredType;
  static constexpr int kBits = BitsOf(kWeightType);
  static constexpr bool kIsQuantized = kWeightType != kType;
  static constexpr bool kTakesZeroPoints =
      kWeightType == DataType::kInt4 || (kWeightType == DataType::kInt8 && kSmallBlocks);
  // The weights stay 2^kTinyExponent times too small, and the activations make up for it.
  static constexpr bool kIsTiny = kWeightType == DataType::kFp4E2M1 && kType == DataType::kBFloat16;
  using Widener = WordWidener<kWeightType, kType>;

  static constexpr int kChunkEntries = kSmallBlocks ? 16 / kBits : 1;  // Of a table of factors.
  static constexpr int kLaneChunks = kIsQuantized ? 1 : 2;             // Of a step.
  static constexpr int kStepBytes = 4 * kLaneChunks * kChunkBytes;
  static constexpr int kStepElements = kStepBytes * 8 / kBits;

  // A warp keeps so many steps in flight. Further stages hold what it fetches before its wait.
  static constexpr int kLeastStages = kIsQuantized ? 3 : 2;
  // From one of a warp's steps to its next. Warps that take them in turn read in address order, but
  // change strips more often, for which only 16-bit weights leave the time.
  static constexpr int kStride = kIsQuantized ? 1 : kWorkerWarps;
};

// Where a chunk's entries lie in a table of scales or zero points, and which words hold them.
// Offsets count bytes, or for INT4 nibbles.
struct FactorLayout {
  DataType type = DataType::kUnset;
  uint32_t block_reciprocal;  // 2^31 over the fragments in a block, rounded up.
  uint32_t block_stride;
  uint32_t span;  // From the start of a column's first entry to the end of its last.
  uint32_t words;
  uint32_t plain_steps;   // The first so many have adjacent words, all within the span.
  uint32_t place_mask;    // All ones if the words are adjacent. Otherwise each entry has its own.
  bool ends_inside_word;  // The table as a whole.
  // From the chunk's first entry.
  uint32_t word_offsets[kChunkFragments];
  uint32_t entry_offsets[kChunkFragments];
};

// What the host has worked out, so that a block has little to do before its first load.
struct Plan {
  uint32_t block_strips;     // At the least.
  uint32_t longer_blocks;    // The first ones, which have `tile_strips` more.
  uint32_t tile_strips;      // So many stay together.
  uint32_t steps;            // Of a strip.
  uint32_t step_reciprocal;  // 2^31 over that, rounded up.
  int32_t column_bytes;
  uint32_t plain_steps;  // Before the strip's last, and plain in both tables.
  uint32_t stages;       // Of a worker's ring.
  uint32_t stage_bytes;
  uint32_t ring_vectors;  // The dynamic shared memory has the rings, and then the activations.
  uint64_t cache_hint;    // For the weights.
  uint32_t rows;
  uint32_t k;
  bool defers_norm;  // See activations.cuh.
  RowNorm norm;
  FactorLayout scales;
  Rows a;
  FactorLayout zero_points;
};

// Two blocks' registers fit an SM: 80 for each thread, until the workers get some of the
// finishers'.
CUTE_DEVICE void TakeRegisters() { cutlass::arch::warpgroup_reg_alloc<88>(); }
CUTE_DEVICE void GiveRegisters() { cutlass::arch::warpgroup_reg_dealloc<64>(); }

CUTE_DEVICE uint4* DynamicMemory() {
  extern __shared__ __align__(128) uint4 memory[];
  return memory;
}

// A named barrier. Threads that only have news for the others arrive without waiting.
template <uint32_t kId, int kCount>
struct ThreadGroup {
  static constexpr int kThreads = kCount;
  CUTE_DEVICE static void Wait() { cutlass::arch::NamedBarrier::sync(kThreads, kId); }
  CUTE_DEVICE static void Arrive() { cutlass::arch::NamedBarrier::arrive(kThreads, kId); }
};
using SetUp = ThreadGroup<0, kThreads>;   // Finishers arrive, and workers wait.
using Summed = ThreadGroup<1, kThreads>;  // The other way round.
using AllWorkers = ThreadGroup<2, kWorkers>;
using AllFinishers = ThreadGroup<3, kFinishers>;

}  // namespace kernelwire::cuda::hopper::gemv
