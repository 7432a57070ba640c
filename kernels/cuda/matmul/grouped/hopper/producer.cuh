#pragma once

// The producer warpgroup. Weights and the rows of a have a ring each, since the weights can load
// while the kernel before still writes a. Both rings run on from one item into the next.

#include <cstdint>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/grouped/hopper/config.cuh"

namespace kernelwire::cuda::hopper::grouped {

// One of the two boxes of a stage of weights. With a gate, the second has the columns of `up`.
template <typename Config>
CUTE_DEVICE Coordinate BoxOf(const Arguments& arguments, const Work& work, int stage, int box) {
  return {.row = work.column + box * (arguments.gated ? arguments.columns : Config::kColumns / 2),
          .head = work.expert & arguments.expert_mask,
          .byte = stage * kPanelBytes};
}

// Memory is idle while the route runs. So a warp asks L2 for the start of the item that its block
// will take if each expert has one tile.
template <typename Config>
CUTE_DEVICE void PrefetchLikelyWeights(const Arguments& arguments) {
  const auto item = static_cast<int>(blockIdx.x);
  const Work work = {.expert = item / arguments.column_tiles,
                     .column = item % arguments.column_tiles * Config::kColumns >> arguments.gated};
  if (Lane() == 0) {
#pragma unroll 1
    for (int box = 0; box < 2 * Config::kWeightStages; ++box) {
      Config::WeightStage::Prefetch(arguments.weights,
                                    BoxOf<Config>(arguments, work, box / 2, box % 2));
    }
  }
  __syncwarp();
}

// The tiles of one expert are about equally tall. Its items go down the rows first, so that those
// which share weights run at the same time.
template <typename Config>
CUTE_DEVICE Work FindWork(const Arguments& arguments, uint32_t item, bool& shares_weights) {
  const uint32_t column_tiles = arguments.column_tiles;
  if (item >= arguments.sorted.max_tiles * column_tiles) return {};
  const PairRange segment = arguments.sorted.tiles[item / column_tiles];
  const uint32_t rows = segment.rows;
  if (rows == 0) return {};
  const uint32_t tiles = CeilDiv(rows, Config::kRows);
  const uint32_t height = RoundUp(CeilDiv(rows, tiles), Config::kRowStep);
  const uint32_t index = item - segment.first_tile * column_tiles;
  const uint32_t first = index % tiles * height;
  const int width = arguments.gated ? Config::kColumns / 2 : Config::kColumns;
  shares_weights = tiles > 1;
  return {.expert = segment.expert,
          .begin = static_cast<int32_t>(segment.begin + first),
          .rows = static_cast<int32_t>(min(height, rows - first)),
          .column = static_cast<int32_t>(index / tiles) * width};
}

// Items differ in cost, so a block takes its next one only as it nears the end of the last. The
// next kernel is admitted only then, so that its first weights do not delay the last of these,
// unless it can go on to multiply them.
template <typename Config>
CUTE_DEVICE void LoadWeights(const Arguments& arguments, typename Config::Shared& shared) {
  using Stage = Config::WeightStage;
  constexpr int kBoxColumns = Config::kColumns / 2;
  const int stages = CeilDiv(arguments.steps, Config::kWeightStageSteps);
  typename Pipeline<Config::kWeightStages>::Cursor at;
  WorkQueue::Cursor queue_at;
#pragma unroll 1
  for (uint32_t item = blockIdx.x;;) {
    bool shares_weights = false;
    const Work work = FindWork<Config>(arguments, item, shares_weights);
    shared.queue.Push(queue_at, work);
    if (work.rows == 0) return AdmitNextKernel();
    uint32_t taken = 0;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, at.Advance()) {
      uint64_t* full = shared.weight_pipeline.Acquire(at);
      if (Lane() != 0) continue;
      cute::tma_store_fence();  // A barrier alone does not keep TMA behind the consumers' ldmatrix.
      Barrier::arrive_and_expect_tx(full, sizeof(Stage));
      for (const int box : {0, 1}) {
        Stage& to = shared.weights[at.stage];
        const Coordinate from = BoxOf<Config>(arguments, work, stage, box);
        if (shares_weights || !arguments.fills_lines) {
          to.Load(arguments.weights, from, box * kBoxColumns, full);
        } else {
          to.template Load<CacheHint::EVICT_FIRST>(arguments.weights, from, box * kBoxColumns,
                                                   full);
        }
      }
      if (stage == max(stages - 2, 0)) taken = atomicInc(arguments.items_taken, ~0U);
    }
    item = gridDim.x + Uniform(taken);
  }
}

// Waits until the first product has written a tile's rows. All its blocks are running by now, since
// each has admitted this kernel.
CUTE_DEVICE void AwaitRows(const Arguments& arguments, const Work& work) {
  while (true) {
    uint32_t done;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(done)
                 : "l"(&arguments.sorted.items_done[work.begin])
                 : "memory");
    if (__all_sync(~0U, done == arguments.awaited_items)) return;
    __nanosleep(100);
  }
}

// TMA cannot gather, so each thread copies the same 16 bytes of a few rows in every step. Past the
// end of K it writes zeros. Rows past the tile's keep whatever they hold, which reaches only
// results that are not stored.
template <typename Config>
CUTE_DEVICE void GatherRows(const Arguments& arguments, int thread,
                            typename Config::Shared& shared) {
  constexpr int kStepUnits = kStepK / kUnitElements;
  constexpr int kPassRows = Config::kGatherWarps * kWarpSize / kStepUnits;
  constexpr int kPasses = CeilDiv(Config::kRows, kPassRows);
  const int first_row = thread / kStepUnits;
  const int units = arguments.k / kUnitElements;
  const int stages = CeilDiv(arguments.steps, Config::kRowStageSteps);
  typename Pipeline<Config::kRowStages>::Cursor at;
  // Consumers store nothing before they have these rows.
  const bool awaits_tiles = !Config::kIsTall && arguments.awaited_items > 0;
  if (!awaits_tiles) AwaitEarlierKernels();
  shared.queue.ForEach([&](const Work& work) {
    uint32_t starts[kPasses];  // In units.
    ForEachIndex<kPasses>([&](int pass) {
      starts[pass] =
          arguments.sorted.pairs[work.begin + min(first_row + pass * kPassRows, work.rows - 1)];
    });
    ForEachIndex<kPasses>([&](int pass) {
      starts[pass] = arguments.a.OffsetOf(starts[pass], arguments.sorted.slots) >> 3;
    });

    if (awaits_tiles) AwaitRows(arguments, work);

    int unit = thread % kStepUnits;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, at.Advance()) {
      uint64_t* full = shared.row_pipeline.Acquire(at);
      const uint4* from = static_cast<const uint4*>(arguments.a.data) + unit;
      const auto place = [&](int row) {
        return cute::cast_smem_ptr_to_uint(&shared.rows[at.stage][0].At(row, thread % kStepUnits));
      };
      const uint32_t to[] = {place(first_row), place(first_row + kPassRows)};
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (first_row + pass * kPassRows >= work.rows) {
          if (Config::kIsTall) continue;
          break;
        }
        const uint4* row;  // Volatile, or each start would take two registers.
        asm volatile("mad.wide.u32 %0, %1, 16, %2;" : "=l"(row) : "r"(starts[pass]), "l"(from));
        ForEachIndex<Config::kRowStageSteps>([&](int step) {
          // Every second pass has the same swizzle, and so a constant distance.
          const uint32_t offset = (step * Config::kRows + pass / 2 * 2 * kPassRows) * kPanelBytes;
          asm volatile(
              "{ .reg .pred p; setp.ge.s32 p, %2, %3; cp.async.cg.shared.global [%0], [%1], 16, p; "
              "}"
              :
              : "r"(to[pass % 2] + offset), "l"(row + step * kStepUnits), "r"(unit),
                "r"(units - step * kStepUnits)
              : "memory");
        });
      }
      unit += Config::kRowStageSteps * kStepUnits;
      cutlass::arch::cpasync_barrier_arrive_noinc(full);
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
  if (awaits_tiles) AwaitEarlierKernels();
}

}  // namespace kernelwire::cuda::hopper::grouped
