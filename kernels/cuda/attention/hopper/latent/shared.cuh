#pragma once

// The shared memory of the latent kernel, and who waits for whom.
//
// For each segment, the queries pass through the ring, and then the blocks of keys. Every stage
// goes round in the same way:
//
//   loader ── ring.full ──▶ scorer ── scored ──▶ both accumulators ── ring.empty ──▶ loader

#include <cstdint>

#include "kernels/cuda/attention/hopper/latent/work_list.cuh"
#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"

namespace kernelwire::cuda::hopper::latent {

inline constexpr int kStages = 3;
inline constexpr int kAccumulators = 2;  // Warpgroups, each with some of the output's columns.
// The warpgroups are the accumulators, the scorer and the loader.
inline constexpr int kWarps = (kAccumulators + 2) * kWarpgroupWarps;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kAccumulatorColumns = kLatentValueHeadDim / kAccumulators;

// Keys, or as many query rows.
struct Stage : SharedTile<kLatentBlockKeys, 2 * kLatentHeadDim> {
  template <int kColumns>
  CUTE_DEVICE const auto& Columns(int first) const {
    return reinterpret_cast<const SharedTile<kRows, 2 * kColumns>&>(units[2 * first / kPanelBytes]);
  }
};

struct Probabilities : SharedTile<kLatentTileRows, kPanelBytes> {
  static constexpr int kRowBytes = 2 * kLatentBlockKeys;  // The rest of each row is unused.
};

// The stages that an item's queries take.
CUTE_DEVICE int QueryStages(const Arguments& arguments, const WorkItem& item) {
  return Uniform(RowsOfTile(arguments, item) > Stage::kRows ? 2 : 1);
}

using Cursor = Pipeline<kStages>::Cursor;

struct Shared {
  CUTE_DEVICE void Init() {
    ring.Init(kAccumulators * kWarpgroupWarps, /*producer_warps=*/kWarpgroupThreads);
    for (uint64_t& barrier : scored) Barrier::init(&barrier, kWarpgroupWarps);
    finished.Init(kAccumulators * kWarpgroupWarps, kWarpgroupWarps);
    cutlass::arch::fence_barrier_init();
  }

  Stage stages[kStages];
  Probabilities probabilities[kStages];
  // The queries' last columns. The scorer's registers hold the others, to make room for a third
  // stage.
  SharedTile<kLatentTileRows, 2 * 256> query_tail;

  // What each row's accumulators are multiplied by before a block is added.
  float rescale[kStages][kLatentTileRows];
  // At the end of a segment: where each row goes, or null, and what normalizes it.
  uint16_t* destinations[kLatentTileRows];
  float factors[kLatentTileRows];

  // A copy of the work list, if it fits.
  static constexpr int kItems = 128;
  WorkItem items[kItems];
  WorkList list;
  int32_t warp_sums[kWarps];

  Pipeline<kStages> ring;  // Each thread of the loader arrives for itself.
  uint64_t scored[kStages];
  Pipeline<1> finished;  // Of the destinations and factors.
};

}  // namespace kernelwire::cuda::hopper::latent
