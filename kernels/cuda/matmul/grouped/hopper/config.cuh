#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/matmul/grouped/hopper/experts.h"
#include "kernels/cuda/matmul/grouped/hopper/factor_table.cuh"
#include "kernels/cuda/matmul/grouped/hopper/interleave.cuh"

namespace kernelwire::cuda::hopper::grouped {

// One panel of the rows of a.
inline constexpr int kStepK = kPanelBytes / sizeof(uint16_t);

// One item of work: a tile of an expert's pairs, times some columns of its weights.
struct alignas(16) Work {
  int32_t expert;
  int32_t begin;   // Among the sorted pairs.
  int32_t rows;    // With none, there is no more work.
  int32_t column;  // Of c.
};

// Hands a block's items from the warp that finds them to all its other warps.
class WorkQueue {
  using Barriers = Pipeline<2>;

 public:
  using Cursor = Barriers::Cursor;

  CUTE_DEVICE void Init(int reading_warps) { barriers_.Init(reading_warps); }

  CUTE_DEVICE void Push(Cursor& at, const Work& work) {
    uint64_t* full = barriers_.Acquire(at);
    if (Lane() == 0) {
      items_[at.stage] = work;
      Barrier::arrive(full);
    }
    at.Advance();
  }

  template <typename Visit>
  CUTE_DEVICE void ForEach(Visit visit) {
    Cursor at;
#pragma unroll 1
    while (true) {
      barriers_.Wait(at);
      Work work = items_[at.stage];
      work.rows = Uniform(work.rows);
      barriers_.Release(at);
      if (work.rows == 0) return;
      visit(work);
      __syncwarp();  // Or ptxas would keep no cursor in a uniform register.
    }
  }

 private:
  Work items_[2];
  Barriers barriers_;
};

template <DataType kRowType, DataType kStoredType, bool kIsTallTile>
struct Config {
  static constexpr DataType kType = kRowType;
  static constexpr DataType kWeightType = kStoredType;
  static constexpr bool kIsTall = kIsTallTile;
  static constexpr int kBits = BitsOf(kWeightType);
  static constexpr bool kIsQuantized = kWeightType != kType;

  // A tile's height is its pairs, rounded up to a multiple of kRowStep.
  static constexpr int kRows = TileRows(kWeightType, kIsTall);
  static constexpr int kRowStep = !kIsTall ? 8 : kIsQuantized ? 32 : 16;
  // Each consumer, a warpgroup, multiplies the pairs by slabs of 64 columns of weights.
  static constexpr int kConsumers = kIsTall ? 2 : 1;
  static constexpr int kSlabs = kIsTall ? 2 : 1;
  static constexpr int kColumns = kConsumers * kSlabs * kWarpgroupRows;

  // After the consumers, one warp brings the weights, and the others gather the rows of a.
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kGatherWarps = kIsTall ? 3 : 1;
  static constexpr int kThreads = (kConsumerWarps + 1 + kGatherWarps) * kWarpSize;
  static constexpr int kBlocksPerMultiprocessor = kIsTall ? 1 : 4;

  // A stage of weights is one panel of each column. Few rows keep pace with it, to save barriers.
  static constexpr int kWeightStageSteps = 16 / kBits;
  static constexpr int kRowStageSteps = kIsTall ? 1 : kWeightStageSteps;
  static constexpr int kWeightStages = kIsTall ? 4 : kBits == 4 ? 3 : 5;
  static constexpr int kRowStages = kIsTall ? (kRows == 128 ? 5 : 4) : (kIsQuantized ? 3 : 6);

  using WeightStage = SharedTile<kColumns, kPanelBytes>;
  using RowPanel = SharedTile<kRows, kPanelBytes>;
  using Accumulators = Accumulator<kRows>[kSlabs];

  // A consumer's results pass through shared memory, a few rows at a time. The spare unit avoids
  // bank conflicts.
  static constexpr int kStagedRows = std::min(kRows, 32);
  using Staging = uint4[kStagedRows][kSlabs * kWarpgroupRows / kUnitElements + 1];

  struct Shared {
    WeightStage weights[kWeightStages];
    RowPanel rows[kRowStages][kRowStageSteps];
    Staging staging[kConsumers];
    Pipeline<kWeightStages> weight_pipeline;
    Pipeline<kRowStages> row_pipeline;
    WorkQueue queue;
  };
};

struct Arguments {
  CUtensorMap weights;  // Its rows are columns, and its heads experts.
  SortedPairs sorted;
  uint32_t* items_taken;  // Beyond each block's first.
  PairRows a;
  FactorTable scales;
  FactorTable zero_points;
  Rows bias;  // A row for each expert.
  int64_t bias_column_stride;
  Rows c;
  int32_t k;
  uint32_t steps;
  uint32_t last_half_step;
  int32_t columns;  // Of c.
  int32_t column_tiles;
  int32_t expert_mask;  // 0 if all experts have the same weights.
  bool starts_early;
  bool fills_lines;  // Whether a stage of a column is one whole line of L2.
  // Only short tiles heed the next three. Their second product waits for each tile's rows, and not
  // for the whole first.
  bool guesses_first_item;
  bool counts_items;
  uint32_t awaited_items;  // Of each tile. With 0, it waits for the kernel before.
  bool gated;
  SwishGate gate;
};

// Which weights a consumer warp takes. wgmma gives a thread two of a slab's columns, here called
// its halves. With a gate they are a column of the gate and the same one of `up`, and otherwise
// they are 32 apart. A stage holds first the gate's columns and then those of `up`.
template <typename Config>
struct WarpColumns {
  static constexpr int kHalf = kWarpgroupRows / 2;

  CUTE_DEVICE static int PerSlab(bool gated) { return gated ? kHalf : 2 * kHalf; }

  // The first of eight columns of c, counted from the tile's.
  CUTE_DEVICE static int OfResult(bool gated, int slab, int half) {
    return (Warp() / kWarpgroupWarps * Config::kSlabs + slab) * PerSlab(gated) +
           (gated ? 0 : half * kHalf) + Warp() % kWarpgroupWarps * 8;
  }

  CUTE_DEVICE static int InStage(bool gated, int slab, int half) {
    return OfResult(gated, slab, half) + (gated ? half * Config::kColumns / 2 : 0);
  }

  // This thread's column of the expert's weights. Those past the edge repeat the last.
  CUTE_DEVICE static int OfWeights(const Arguments& arguments, const Work& work, int slab,
                                   int half) {
    const int column = work.column + OfResult(arguments.gated, slab, half) + Lane() / 4;
    return min(column, arguments.columns - 1) + (arguments.gated ? half * arguments.columns : 0);
  }
};

}  // namespace kernelwire::cuda::hopper::grouped
