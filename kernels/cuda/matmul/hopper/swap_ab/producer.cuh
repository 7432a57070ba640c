#pragma once

// The producer warpgroup. The weights and the rows of a have warps of their own, since the weights
// can load while the kernel before still runs.

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/ring.cuh"

namespace kernelwire::cuda::hopper::swap_ab {

// Each kind of load has two warps, which take the stages in turn: one issues copies too slowly.
inline constexpr int kLoadWarps = 2;

// One lane calls load(tile, step, stage, barrier) for each of this warp's stages, once it is free.
template <typename Load>
CUTE_DEVICE void FillStages(const Arguments& arguments, Shared& shared, int warp, Load load) {
  const StepRange steps(arguments);
  Ring ring(arguments, shared, warp);
  int step = steps.begin + warp;
  if (!cute::elect_one_sync()) return;
  ForEachTile(arguments, [&](Corner tile) {
#pragma unroll 1
    for (; step < steps.end; step += kLoadWarps) {
      load(tile, step, ring.stage(), ring.Acquire());
      ring.Advance(kLoadWarps);
    }
    step -= steps.end - steps.begin;
  });
}

template <typename Config>
CUTE_DEVICE void LoadRows(const Arguments& arguments, Shared& shared, int warp) {
  using RowTile = Config::RowTile;
  cute::prefetch_tma_descriptor(&arguments.a_map);
  AwaitRing();
  AwaitEarlierKernels();
  FillStages(arguments, shared, warp, [&](Corner tile, int step, uint8_t* stage, uint64_t* full) {
    Barrier::arrive_and_expect_tx(full, sizeof(RowTile));
    reinterpret_cast<RowTile*>(stage)->Load(
        arguments.a_map, {.row = tile.row, .byte = step * RowTile::kRowBytes}, 0, full);
  });
}

template <typename Config>
CUTE_DEVICE void LoadWeights(const Arguments& arguments, Shared& shared, int warp) {
  cute::prefetch_tma_descriptor(&arguments.weight_maps[warp]);
  const int half_bytes = arguments.tiling.columns() / 2 * Config::kColumnBytes;
  // Weights that only one tile reads should not push anything else out of L2.
  const auto hint = static_cast<uint64_t>(arguments.has_one_row_of_tiles ? CacheHint::EVICT_FIRST
                                                                         : CacheHint::EVICT_NORMAL);
  AwaitRing();
  if (!arguments.weights_are_constant) AwaitEarlierKernels();
  FillStages(arguments, shared, warp, [&](Corner tile, int step, uint8_t* stage, uint64_t* full) {
    Barrier::arrive_and_expect_tx(full, 2 * half_bytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cute::SM90_TMA_LOAD_4D::copy(&arguments.weight_maps[half], full, hint,
                                   stage + sizeof(typename Config::RowTile) + half * half_bytes,
                                   step * Config::kColumnBytes,
                                   tile.column + arguments.halves[half].first_column, 0, 0);
    }
  });
}

}  // namespace kernelwire::cuda::hopper::swap_ab
