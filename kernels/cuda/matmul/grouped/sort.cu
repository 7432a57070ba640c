// A stable counting sort in one block. Each warp takes a range of the pairs, and has a counter for
// each group: first of its pairs in that group, and then of the place where its next one goes.

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/matmul/grouped/sort.h"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kMaxWarps = 32;
constexpr int kMaxCounters = kMaxGroups;

// Gives each lane, in order, `count` places from `next` on. Returns its first.
__device__ int TakePlaces(int count, int& next) {
  int sum = count;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int lower = __shfl_up_sync(~0U, sum, distance);
    if (Lane() >= distance) sum += lower;
  }
  const int first = next + sum - count;
  next += __shfl_sync(~0U, sum, kWarpSize - 1);
  return first;
}

// One warp turns the counts into places, and writes the tiles. A lane takes a group at a time.
__device__ void PlaceGroups(int* counters, int warps, int groups, const SortedPairs& sorted) {
  int next_place = 0;
  int next_tile = 0;
  for (int first = 0; first < groups; first += kWarpSize) {
    const int group = first + Lane();
    const int own_counters = group < groups ? warps : 0;
    int rows = 0;
    for (int warp = 0; warp < own_counters; ++warp) rows += counters[warp * groups + group];
    int place = TakePlaces(rows, next_place);
    int tile = TakePlaces(CeilDiv(rows, sorted.tile_rows), next_tile);
    for (int done = 0; done < rows; done += sorted.tile_rows) {
      sorted.tiles[tile++] = {group, place + done, min(sorted.tile_rows, rows - done)};
    }
    for (int warp = 0; warp < own_counters; ++warp) {
      const int count = counters[warp * groups + group];
      counters[warp * groups + group] = place;
      place += count;
    }
  }
  for (int tile = next_tile + Lane(); tile < sorted.tile_count; tile += kWarpSize) {
    sorted.tiles[tile] = {};
  }
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    SortPairsKernel(const __grid_constant__ GroupedMatmulArgs args, const SortedPairs sorted) {
  __shared__ int counters[kMaxCounters];
  const auto warps = static_cast<int>(blockDim.x / kWarpSize);
  const auto groups = static_cast<int>(args.count());
  const auto pairs = static_cast<int>(args.pairs());
  const int share = RoundUp(CeilDiv(pairs, warps), kWarpSize);
  const int begin = Warp() * share;
  const int end = min(begin + share, pairs);
  int* const own = counters + Warp() * groups;

  for (int group = Lane(); group < groups; group += kWarpSize) own[group] = 0;
  __syncwarp();
  for (int pair = begin + Lane(); pair < end; pair += kWarpSize) {
    const auto group = static_cast<int>(args.GroupOf(pair));
    sorted.groups[pair] = group;
    atomicAdd(&own[group], 1);
  }
  __syncthreads();
  if (Warp() == 0) PlaceGroups(counters, warps, groups, sorted);
  __syncthreads();

  for (int first = begin; first < end; first += kWarpSize) {
    const int pair = first + Lane();
    const int group = pair < end ? sorted.groups[pair] : -1;
    const uint32_t peers = __match_any_sync(~0U, group);
    const int earlier = __popc(peers & ((1U << Lane()) - 1));
    if (group >= 0) sorted.pairs[own[group] + earlier] = pair;
    __syncwarp();  // All have read the counter that the first of them advances.
    if (group >= 0 && earlier == 0) own[group] += __popc(peers);
    __syncwarp();
  }
}

}  // namespace

cudaError_t LaunchSortPairs(const GroupedMatmulArgs& args, const SortedPairs& sorted,
                            cudaStream_t stream) {
  const auto warps = static_cast<unsigned>(std::min<int64_t>(
      {CeilDiv(args.pairs(), 2 * kWarpSize), kMaxWarps, kMaxCounters / args.count()}));
  SortPairsKernel<<<1, warps * kWarpSize, 0, stream>>>(args, sorted);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
