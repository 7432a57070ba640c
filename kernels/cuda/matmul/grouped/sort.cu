// A counting sort in one block. Each group has a counter: first of its pairs, and then of the place
// where its next one goes.

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/matmul/grouped/sort.h"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kMaxThreads = 1024;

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
__device__ void PlaceGroups(int* counters, int groups, const SortedPairs& sorted) {
  int next_place = 0;
  int next_tile = 0;
  for (int first = 0; first < groups; first += kWarpSize) {
    const int group = first + Lane();
    const int rows = group < groups ? counters[group] : 0;
    const int place = TakePlaces(rows, next_place);
    int tile = TakePlaces(CeilDiv(rows, sorted.tile_rows), next_tile);
    for (int done = 0; done < rows; done += sorted.tile_rows) {
      sorted.tiles[tile++] = {group, place + done, min(sorted.tile_rows, rows - done)};
    }
    if (group < groups) counters[group] = place;
  }
  for (int tile = next_tile + Lane(); tile < sorted.tile_count; tile += kWarpSize) {
    sorted.tiles[tile] = {};
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    SortPairsKernel(const __grid_constant__ GroupedMatmulArgs args, const SortedPairs sorted) {
  __shared__ int counters[kMaxGroups];
  const auto groups = static_cast<int>(args.count());
  const auto for_each = [](int64_t count, auto visit) {
    for (auto i = static_cast<int>(threadIdx.x); i < count; i += static_cast<int>(blockDim.x)) {
      visit(i);
    }
    __syncthreads();
  };
  for_each(groups, [&](int group) { counters[group] = 0; });
  for_each(args.pairs(), [&](int pair) { atomicAdd(&counters[args.GroupOf(pair)], 1); });
  if (Warp() == 0) PlaceGroups(counters, groups, sorted);
  __syncthreads();
  for_each(args.pairs(),
           [&](int pair) { sorted.pairs[atomicAdd(&counters[args.GroupOf(pair)], 1)] = pair; });
}

}  // namespace

cudaError_t LaunchSortPairs(const GroupedMatmulArgs& args, const SortedPairs& sorted,
                            cudaStream_t stream) {
  const int64_t threads = std::min<int64_t>(RoundUp(args.pairs(), kWarpSize), kMaxThreads);
  SortPairsKernel<<<1, static_cast<unsigned>(threads), 0, stream>>>(args, sorted);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
