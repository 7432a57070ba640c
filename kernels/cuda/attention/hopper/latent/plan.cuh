#pragma once

// Checks a call's lengths, offsets and pages, and makes its work list.

#include <cstdint>

#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/attention/hopper/latent/shared.cuh"
#include "kernels/cuda/attention/hopper/latent/work_list.cuh"

namespace kernelwire::cuda::hopper::latent {

// Loading an item's queries and writing its output take as long as this many blocks of keys.
inline constexpr int kItemOverheadBlocks = 2;
// Smaller splits save less time than merging them takes.
inline constexpr int kLeastSplitBlocks = 2;

// Ragged sequence b starts at item first_row / item_rows + b, which leaves room for all its rows
// without a prefix sum, at the cost of some empty items.
inline int32_t ItemCount(const AttentionParams& params, int item_rows) {
  const int32_t rows = params.q_rows * params.q_heads;
  return params.ragged_q ? rows / item_rows + params.batch
                         : CeilDiv(rows, item_rows) * params.batch;
}

// All of an item but its end.
CUTE_DEVICE WorkItem DescribeItem(const AttentionParams& params, const SequenceCheck& check,
                                  bool offsets_are_good, int index) {
  const int item_rows = gridDim.x * kLatentTileRows;
  WorkItem item{};
  if (!params.ragged_q) {
    const int per_sequence = CeilDiv(params.q_rows * params.q_heads, item_rows);
    item.batch = index / per_sequence;
    index %= per_sequence;
  } else if (offsets_are_good) {
    int first_item = 0;
    for (int end = params.batch; end - item.batch > 1;) {
      const int middle = item.batch + (end - item.batch) / 2;
      const int its_first = check.q[middle] * params.q_heads / item_rows + middle;
      (its_first <= index ? item.batch : end) = middle;
      if (its_first <= index) first_item = its_first;
    }
    index -= first_item;
  } else {
    item.batch = params.batch - 1;  // It owns all the rows.
  }
  item.sequence = check.batch > 0 ? check.Describe(item.batch, offsets_are_good) : params.uniform;
  item.first_row = index * item_rows;

  const int first_query = item.first_row / params.q_heads;
  const int last_query = (item.first_row + item_rows - 1) / params.q_heads;
  if (first_query < item.sequence.q_len) {
    item.keys =
        VisibleKeys(params, item.sequence, first_query, min(last_query, item.sequence.q_len - 1));
  }
  if (first_query < item.sequence.q_rows) {
    item.blocks = max(CeilDiv(item.keys.end - item.keys.begin, kLatentBlockKeys), 1);
  }
  return item;
}

// Adds every thread's count to `total`, and returns what that was after this thread's.
CUTE_DEVICE int RunningSum(int count, int& total, int32_t (&of_warps)[kWarps]) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int lower = __shfl_up_sync(~0U, count, distance);
    if (Lane() >= distance) count += lower;
  }
  if (Lane() == kWarpSize - 1) of_warps[Warp()] = count;
  __syncthreads();
  const int of_warp = Lane() < kWarps ? of_warps[Lane()] : 0;
  __syncthreads();
  count += total + __reduce_add_sync(~0U, Lane() < Warp() ? of_warp : 0);
  total += __reduce_add_sync(~0U, of_warp);
  return count;
}

// A few items of about one length are quicker if each gets the same number of whole splits, so that
// no thread block starts a second item. Returns that split size, or 0. Each thread has one item's
// cost, which it raises to match.
CUTE_DEVICE int AlignSplits(int even_size, int& cost) {
  const int items = __syncthreads_count(cost > 0);
  if (items < 2 || items > gridDim.y) return 0;
  const int parts = gridDim.y / items;
  for (int size = even_size; size <= even_size + kItemOverheadBlocks; ++size) {
    if (__syncthreads_or(cost > parts * size)) continue;
    if (cost > 0) cost = parts * size;
    return size;
  }
  return 0;
}

CUTE_DEVICE int EvenSplitSize(int total) {
  return max(CeilDiv(total, static_cast<int>(gridDim.y)), kLeastSplitBlocks);
}

// Called by all threads of every block, since that takes less time than a launch of its own would.
// They all arrive at the same list. The first block leaves it in scratch for the merge, and one
// that is too long for shared memory is written there by all.
CUTE_DEVICE void MakeWorkList(const Arguments& arguments, Shared& shared) {
  const bool fits = arguments.item_count <= Shared::kItems;
  const bool writes_scratch = !fits || (blockIdx.x == 0 && blockIdx.y == 0);
  const bool offsets_are_good =
      __syncthreads_and(arguments.check.CheckOffsets(threadIdx.x, kThreads));
  int total = 0;
  int aligned_size = 0;
#pragma unroll 1
  for (int first = 0; first < arguments.item_count; first += kThreads) {
    const int index = first + threadIdx.x;
    const bool exists = index < arguments.item_count;
    WorkItem item{};
    if (exists) item = DescribeItem(arguments.params, arguments.check, offsets_are_good, index);
    int cost = item.blocks > 0 ? kItemOverheadBlocks + item.blocks : 0;
    item.end = RunningSum(cost, total, shared.warp_sums);
    if (fits) aligned_size = AlignSplits(EvenSplitSize(total), cost);
    if (aligned_size > 0) item.end = RunningSum(cost, total = 0, shared.warp_sums);
    if (exists && fits) shared.items[index] = item;
    if (exists && writes_scratch) arguments.items[index] = item;
  }
  if (threadIdx.x == 0) {
    const int split_size = aligned_size > 0 ? aligned_size : EvenSplitSize(total);
    shared.list = {fits ? shared.items : arguments.items, split_size};
    if (writes_scratch) *arguments.split_size = split_size;
  }
  __syncthreads();
}

// Called by every warp of a grid. The loader reads a bad page as zeros, so it only has to be
// reported.
CUTE_DEVICE void CheckPages(const SequenceCheck& check) {
  constexpr int kPagesPerWarp = 8 * kWarpSize;
  if (check.max_pages == 0 || check.batch == 0) return;
  const int warps = gridDim.x * gridDim.y * kWarps;
  const int sharers = min(CeilDiv(check.max_pages, kPagesPerWarp), CeilDiv(warps, check.batch));
  for (int warp = (blockIdx.y * gridDim.x + blockIdx.x) * kWarps + Warp();
       warp / sharers < check.batch; warp += warps) {
    const int batch = warp / sharers;
    check.CheckPages(batch, check.Clamped(batch).kv_len, warp % sharers * kWarpSize + Lane(),
                     sharers * kWarpSize);
  }
}

}  // namespace kernelwire::cuda::hopper::latent
