#pragma once

// The producer warpgroup. The weights and the rows of a have warps of their own, since the weights
// can load while the kernel before still runs.

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/hopper/widen_word.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/ring.cuh"

namespace kernelwire::cuda::hopper::swap_ab {

// Each kind of load has two warps, which take the stages in turn: one issues copies too slowly.
inline constexpr int kLoadWarps = 2;

// Calls visit(tile, step, ring) for this warp's stages. kWarps take them in turn.
template <int kWarps, typename Visit>
CUTE_DEVICE void ForEachStage(const Arguments& arguments, Shared& shared, int warp, Visit visit) {
  const StepRange steps(arguments);
  Ring ring(arguments, shared, warp);
  int step = steps.begin + warp;
  ForEachTile(arguments, [&](Corner tile) {
#pragma unroll 1
    for (; step < steps.end; step += kWarps) {
      visit(tile, step, ring);
      ring.Advance(kWarps);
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
  if (!cute::elect_one_sync()) return;
  ForEachStage<kLoadWarps>(arguments, shared, warp, [&](Corner tile, int step, const Ring& ring) {
    ring.Acquire();
    uint64_t* const arrived = Config::kPermutesRows ? ring.rows_arrived() : ring.full();
    Barrier::arrive_and_expect_tx(arrived, sizeof(RowTile));
    reinterpret_cast<RowTile*>(ring.stage())
        ->Load(arguments.a_map, {.row = tile.row, .byte = step * RowTile::kRowBytes}, 0, arrived);
  });
}

// Puts each 32 numbers of the rows in the order in which a quad widens its 16 bytes of weights:
// unit i gets pair i of each lane's word.
template <typename Config>
CUTE_DEVICE void PermuteRows(const Arguments& arguments, Shared& shared, int warp) {
  using RowTile = Config::RowTile;
  using Widener = WordWidener<Config::kWeightType, Config::kType>;
  // A warp's load or store takes four rows of a panel.
  constexpr int kAccessBytes = 4 * kPanelBytes;
  constexpr int kBatch = 4;
  const uint32_t from = Lane() * sizeof(uint4);
  const uint32_t to = (Lane() % 8 * 4 + Lane() / 8) * sizeof(uint4);
  AwaitRing();
  ForEachStage<kWarpgroupWarps>(arguments, shared, warp, [&](Corner, int, const Ring& ring) {
    ring.WaitForRows();
#pragma unroll 1
    for (int done = 0; done < RowTile::kBytes; done += kBatch * kAccessBytes) {
      uint8_t* const first = ring.stage() + done;
      const auto unit = [&](int i, uint32_t byte) {
        return first + Swizzled(byte + i % 2 * kAccessBytes, kPanelBytes) +
               i / 2 * 2 * kAccessBytes;
      };
      uint4 numbers[kBatch];
      for (int i = 0; i < kBatch; ++i) numbers[i] = *reinterpret_cast<uint4*>(unit(i, from));
      __syncwarp();
      for (int i = 0; i < kBatch; ++i) {
        const auto [x, y, z, w] = Widener::Permute(numbers[i]);
        cute::SM90_U32x4_STSM_N::copy(x, y, z, w, *reinterpret_cast<cute::uint128_t*>(unit(i, to)));
      }
    }
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) Barrier::arrive(ring.full());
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
  if (!cute::elect_one_sync()) return;
  ForEachStage<kLoadWarps>(arguments, shared, warp, [&](Corner tile, int step, const Ring& ring) {
    ring.Acquire();
    Barrier::arrive_and_expect_tx(ring.full(), 2 * half_bytes);
    uint8_t* const weights = ring.stage() + sizeof(typename Config::RowTile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cute::SM90_TMA_LOAD_4D::copy(&arguments.weight_maps[half], ring.full(), hint,
                                   weights + half * half_bytes, step * Config::kColumnBytes,
                                   tile.column + arguments.halves[half].first_column, 0, 0);
    }
  });
}

}  // namespace kernelwire::cuda::hopper::swap_ab
