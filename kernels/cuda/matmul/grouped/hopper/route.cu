// A route: top-k, a counting sort of the pairs by expert, and the copy of a. One cluster
// chooses and sorts, while the blocks after it copy. The order of an expert's pairs is left to
// chance, since a pair's result does not depend on its place in a tile.

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/grouped/hopper/experts.h"
#include "kernels/cuda/matmul/grouped/hopper/interleave.cuh"
#include "kernels/cuda/matmul/grouped/hopper/top_experts.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"
#include "kernels/cuda/matmul/hopper/row_norm.cuh"

namespace kernelwire::cuda::hopper {
namespace grouped {
namespace {

constexpr int kLeastThreads = 128;
constexpr int kMaxThreads = kMaxExperts;
constexpr int kMaxWarps = kMaxThreads / kWarpSize;
constexpr int kClusterBlocks = 8;

struct Arguments {
  TopExperts top;
  const void* ids;
  DataType id_type;
  PairRows id_strides;
  FaultSink faults;
  RowCopy copy;
  SortedPairs sorted;
};

// The whole block takes a row. A usual one stays in registers, and takes one trip to L2.
template <DataType kType>
CUTE_DEVICE void NormalizeRow(const RowCopy& copy, const uint4* from, uint4* to) {
  constexpr int kHeld = 3;
  __shared__ float of_warps[kMaxWarps];
  const uint32_t units = copy.k / kUnitElements;
  const auto* scale = static_cast<const uint4*>(copy.norm.scale);
  const auto unit_at = [](int turn) { return turn * blockDim.x + threadIdx.x; };
  uint4 numbers[kHeld] = {};
  uint4 scales[kHeld] = {};
  ForEachIndex<kHeld>([&](int turn) {
    if (unit_at(turn) >= units) return;
    numbers[turn] = from[unit_at(turn)];
    scales[turn] = scale[unit_at(turn)];
  });
  const auto for_each_unit = [&](auto visit) {
    ForEachIndex<kHeld>([&](int turn) {
      if (unit_at(turn) < units) visit(unit_at(turn), numbers[turn], scales[turn]);
    });
    for (uint32_t unit = unit_at(kHeld); unit < units; unit += blockDim.x) {
      visit(unit, from[unit], scale[unit]);
    }
  };

  float squares = 0;
  for_each_unit([&](uint32_t, uint4 codes, uint4) {
    for (const float x : FloatVector<kType>(codes).elements) squares += x * x;
  });
  of_warps[Warp()] = WarpSum(squares);
  __syncthreads();
  squares = WarpSum(Lane() < blockDim.x / kWarpSize ? of_warps[Lane()] : 0);
  const float factor = Rsqrt(Quotient(squares, copy.k) + copy.norm.epsilon);
  for_each_unit([&](uint32_t unit, uint4 codes, uint4 scale_codes) {
    StoreInterleaved(Normalized<kType>(codes, factor, scale_codes), to, unit, copy.weight_bits);
  });
}

CUTE_DEVICE void CopyRows(const Arguments& arguments, int block, int blocks) {
  const RowCopy& copy = arguments.copy;
  const uint32_t units = copy.k / kUnitElements;
  const auto from = [&](uint32_t row) {
    return static_cast<const uint4*>(copy.from.data) +
           copy.from.OffsetOf(row, copy.slots) / kUnitElements;
  };
  const auto to = [&](uint32_t row) { return static_cast<uint4*>(copy.to) + int64_t{row} * units; };
  if (copy.norm.present) {
    if (block >= arguments.sorted.tokens) return;
    return copy.type == DataType::kFloat16
               ? NormalizeRow<DataType::kFloat16>(copy, from(block), to(block))
               : NormalizeRow<DataType::kBFloat16>(copy, from(block), to(block));
  }
  const auto warps = static_cast<int>(blockDim.x / kWarpSize);
  const uint32_t parts = CeilDiv(units, kWarpSize);
  for (uint32_t part = block * warps + Warp(); part < arguments.sorted.tokens * copy.slots * parts;
       part += blocks * warps) {
    const uint32_t row = part / parts;
    const uint32_t unit = part % parts * kWarpSize + Lane();
    if (unit < units) StoreInterleaved(from(row)[unit], to(row), unit, copy.weight_bits);
  }
}

// Writes the token's weights, and returns the expert of this lane's slot.
template <int kLaneExperts>
CUTE_DEVICE int Choose(const TopExperts& top, const SortedPairs& sorted, int64_t token) {
  const Choice choice = ChooseExperts<kLaneExperts>(top, token, sorted.experts, sorted.slots);
  if (Lane() < sorted.slots) top.weights[token * sorted.slots + Lane()] = choice.weight;
  return choice.expert;
}

// The sums of `own` over the threads before this one, and over all of the block.
CUTE_DEVICE int2 ScanBlock(int2 own, int2& total) {
  __shared__ int2 of_warps[kMaxWarps];
  int2 sum = own;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int2 lower = {__shfl_up_sync(~0U, sum.x, distance), __shfl_up_sync(~0U, sum.y, distance)};
    if (Lane() >= distance) sum = {sum.x + lower.x, sum.y + lower.y};
  }
  if (Lane() == kWarpSize - 1) of_warps[Warp()] = sum;
  __syncthreads();
  const auto first_warps = [&](int count) -> int2 {
    const int2 term = Lane() < count ? of_warps[Lane()] : int2{};
    return make_int2(__reduce_add_sync(~0U, term.x), __reduce_add_sync(~0U, term.y));
  };
  total = first_warps(blockDim.x / kWarpSize);
  const int2 before = first_warps(Warp());
  return {before.x + sum.x - own.x, before.y + sum.y - own.y};
}

// for_each_pair(visit) calls visit(pair, expert) for this thread's pairs. Between counting and
// placing them, a thread stands for an expert.
template <typename ForEachPair>
CUTE_DEVICE void Sort(const SortedPairs& sorted, ForEachPair for_each_pair) {
  __shared__ int counts[kMaxExperts];  // Of this block's pairs.
  __shared__ int places[kMaxExperts];  // Where its next one goes.
  const int blocks = Cluster::count();
  const auto sync = [&] { blocks == 1 ? __syncthreads() : Cluster::SyncAll(); };
  const auto expert = static_cast<int>(threadIdx.x);
  counts[expert] = 0;
  __syncthreads();
  for_each_pair([&](int, int chosen) { atomicAdd(&counts[chosen], 1); });
  sync();

  int rows = counts[expert];
  int rows_before = 0;
  if (blocks > 1 && expert < sorted.experts) {
    rows = 0;
    ForEachIndex<kClusterBlocks>([&](int block) {
      if (block == blockIdx.x) rows_before = rows;
      rows += *Cluster::Peer(&counts[expert], block);
    });
  }
  const int tiles = CeilDiv(rows, sorted.tile_rows);
  int2 total;
  const auto [begin, first_tile] = ScanBlock({rows, tiles}, total);
  places[expert] = begin + rows_before;
  for (int tile = blockIdx.x; tile < tiles; tile += blocks) {
    sorted.tiles[first_tile + tile] = {expert, begin, rows, first_tile};
  }
  for (int tile = total.y + blockIdx.x * blockDim.x + threadIdx.x; tile < sorted.max_tiles;
       tile += blocks * blockDim.x) {
    sorted.tiles[tile] = {};
  }
  sync();  // After it no block reads another's counts.
  for_each_pair([&](int pair, int chosen) {
    sorted.pairs[atomicAdd(&places[chosen], 1)] = pair;
    sorted.items_done[pair] = 0;
  });
}

// With kLaneExperts of 0 it reads ids. Otherwise each warp of the cluster chooses for one token.
template <int kLaneExperts>
__global__ void __launch_bounds__(kMaxThreads)
    RouteKernel(const __grid_constant__ Arguments arguments) {
  AdmitNextKernel();
  const SortedPairs& sorted = arguments.sorted;
  const int blocks = Cluster::count();
  AwaitEarlierKernels();
  if (blockIdx.x >= blocks) return CopyRows(arguments, blockIdx.x - blocks, gridDim.x - blocks);
  if (threadIdx.x < SortedPairs::kMaxProducts) sorted.items_taken[threadIdx.x] = 0;

  if constexpr (kLaneExperts > 0) {
    const int token = Warp() * blocks + blockIdx.x;
    const bool has_token = token < sorted.tokens;
    const int expert = has_token ? Choose<kLaneExperts>(arguments.top, sorted, token) : 0;
    Sort(sorted, [&](auto visit) {
      if (has_token && Lane() < sorted.slots) visit(token * sorted.slots + Lane(), expert);
    });
  } else {
    Sort(sorted, [&](auto visit) {
      constexpr int kInFlight = 4;
      const int threads = blocks * blockDim.x;
      for (int first = blockIdx.x * blockDim.x + threadIdx.x; first < sorted.size();
           first += kInFlight * threads) {
        int64_t ids[kInFlight];
        ForEachIndex<kInFlight>([&](int i) {
          const int pair = min(first + i * threads, sorted.size() - 1);
          ids[i] = LoadIndex(arguments.ids, arguments.id_type,
                             arguments.id_strides.OffsetOf(pair, sorted.slots));
        });
        ForEachIndex<kInFlight>([&](int i) {
          if (first + i * threads >= sorted.size()) return;
          // A bad id fails the call and counts as 0, so that no row of c keeps stale bytes.
          const bool is_valid =
              arguments.faults.Check(IndexKind::kIndex, ids[i], 0, sorted.experts - 1);
          visit(first + i * threads, is_valid ? static_cast<int>(ids[i]) : 0);
        });
      }
    });
  }
}

// For more tokens than a cluster has warps.
template <int kLaneExperts>
__global__ void __launch_bounds__(kLeastThreads)
    ChooseKernel(const TopExperts top, const SortedPairs sorted) {
  AdmitNextKernel();
  AwaitEarlierKernels();
  const int token = blockIdx.x * (kLeastThreads / kWarpSize) + Warp();
  if (token >= sorted.tokens) return;
  const int expert = Choose<kLaneExperts>(top, sorted, token);
  if (Lane() < sorted.slots) sorted.chosen[token * sorted.slots + Lane()] = expert;
}

// It would take `sorters` threads to give each just one pair, or one lane of a token.
template <int kLaneExperts>
cudaError_t Run(const Arguments& arguments, int sorters, const Launch& launch) {
  const SortedPairs& sorted = arguments.sorted;
  const RowCopy& copy = arguments.copy;
  const int blocks = sorters <= kMaxThreads ? 1 : kClusterBlocks;
  const int threads = RoundUp(
      std::clamp(std::max(CeilDiv(sorters, blocks), sorted.experts), kLeastThreads, kMaxThreads),
      kWarpSize);
  const int64_t units = copy.to ? int64_t{sorted.tokens} * copy.slots * copy.k / kUnitElements : 0;
  const int64_t copiers =
      copy.norm.present ? sorted.tokens
                        : std::min<int64_t>(CeilDiv(units, threads), 4 * launch.multiprocessors);
  const Grid grid = {.blocks = dim3(blocks + RoundUp(static_cast<int>(copiers), blocks)),
                     .threads = threads,
                     .cluster_blocks = static_cast<unsigned>(blocks),
                     .shared_percent = kAllSharedMemoryPercent};
  return LaunchKernel<RouteKernel<kLaneExperts>>(grid, launch, arguments);
}

template <int kLaneExperts>
cudaError_t ChooseAndSort(Arguments arguments, Launch launch) {
  const SortedPairs& sorted = arguments.sorted;
  if (sorted.tokens <= kClusterBlocks * kMaxWarps) {
    return Run<kLaneExperts>(arguments, sorted.tokens * kWarpSize, launch);
  }
  const Grid grid = {.blocks = dim3(CeilDiv(sorted.tokens, kLeastThreads / kWarpSize)),
                     .threads = kLeastThreads};
  const cudaError_t error =
      LaunchKernel<ChooseKernel<kLaneExperts>>(grid, launch, arguments.top, sorted);
  if (error != cudaSuccess) return error;
  arguments.ids = sorted.chosen;
  arguments.id_type = DataType::kInt32;
  arguments.id_strides = {.token_stride = sorted.slots, .slot_stride = 1};
  launch.dependent = true;
  return Run<0>(arguments, sorted.size(), launch);
}

}  // namespace
}  // namespace grouped

cudaError_t LaunchRoute(const Route& route, const SortedPairs& sorted, const Launch& launch) {
  const grouped::Arguments arguments = {
      .top = route.top.value_or(TopExperts()),
      .ids = route.ids.data,
      .id_type = route.ids.type,
      .id_strides = {.token_stride = route.ids.strides[0], .slot_stride = route.ids.strides[1]},
      .faults = route.faults,
      .copy = route.copy,
      .sorted = sorted};
  if (!route.top) return grouped::Run<0>(arguments, sorted.size(), launch);
  if (sorted.experts <= 4 * kWarpSize) return grouped::ChooseAndSort<4>(arguments, launch);
  return grouped::ChooseAndSort<TopExperts::kMaxExperts / kWarpSize>(arguments, launch);
}

}  // namespace kernelwire::cuda::hopper
