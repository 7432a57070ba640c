#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/arguments.cuh"
#include "kernels/cuda/attention/hopper/decode/grid.cuh"
#include "kernels/cuda/attention/hopper/decode/sequence_work.cuh"

namespace kernelwire::cuda::hopper {

// Carries segments from the scheduler's warp to the others. One that does not exist ends them.
struct SegmentQueue {
  static constexpr int kStages = 4;
  using Cursor = Pipeline<kStages>::Cursor;

  // Called by a whole warp, of which one lane has the segment.
  CUTE_DEVICE void Push(Cursor& at, const Segment& segment, bool is_mine) {
    uint64_t* full = pipeline.Acquire(at);
    if (is_mine) {
      slots[at.stage] = segment;
      Barrier::arrive(full);
    }
    at.Advance();
  }

  // Called by a whole warp.
  template <typename Visit>
  CUTE_DEVICE void ForEach(Visit visit) {
#pragma unroll 1
    for (Cursor at;; pipeline.Release(at)) {
      pipeline.Wait(at);
      if (!slots[at.stage].exists()) return;
      visit(slots[at.stage]);
      __syncwarp();
    }
  }

  Segment slots[kStages];
  Pipeline<kStages> pipeline;
};

// Split-KV scheduling. Lays the visible key blocks of all sequences end to end, and cuts them into
// equal splits, however the lengths differ. A sequence with more tiles of rows than the grid is
// laid down in several passes. Each thread block takes one split of one KV head, so the heads of a
// key are read at about the same time.
//
// One warp works this out, 32 sequences at a time, before anything can be loaded. A lone warp runs
// only some 300 instructions a microsecond, so this path is kept short.
class SplitKv {
 public:
  CUTE_DEVICE explicit SplitKv(const DecodeArguments& arguments)
      : arguments_(arguments), batch_(arguments.check.batch) {}

  // Called by a whole warp. Calls visit(segment, lane), where only that lane's segment counts,
  // until it returns false.
  template <typename Visit>
  CUTE_DEVICE void ForEachSegment(Visit visit) const {
    // The first 32 sequences come last, and so need not be measured again.
    SequenceWork mine;
    int total = 0;
    bool in_order = true;
#pragma unroll 1
    for (int first = (batch_ - 1) & -kWarpSize; first >= 0; first -= kWarpSize) {
      mine = SequenceWork::Of(arguments_, first + Lane());
      total += mine.passes * Cost(mine);
      in_order &= mine.is_in_order();
    }
    if (!__all_sync(~0U, in_order)) return;
    const int size = arguments_.splits.div(__reduce_add_sync(~0U, total) + gridDim.y - 1);
    const int begin = Split() * size;
    const int end = begin + size;

#pragma unroll 1
    for (int first = 0, passed = 0;; mine = SequenceWork::Of(arguments_, first + Lane())) {
      const int my_end = passed + SumUpToLane(mine.passes * Cost(mine));
      const int my_begin = my_end - mine.passes * Cost(mine);
      uint32_t lanes = __ballot_sync(~0U, min(my_end, end) > max(my_begin, begin));
#pragma unroll 1
      for (; lanes != 0; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
#pragma unroll 1
        for (int pass = 0, passes = __shfl_sync(~0U, mine.passes, lane); pass < passes; ++pass) {
          const Segment segment = Cut(mine, first + lane, pass, my_begin, size);
          const bool has_work = segment.exists() && segment.key_blocks.blocks > 0;
          if (__shfl_sync(~0U, has_work, lane) && !visit(segment, lane)) return;
        }
      }
      first += kWarpSize;
      passed = __shfl_sync(~0U, my_end, kWarpSize - 1);
      if (first >= batch_ || passed >= end) return;
    }
  }

 private:
  // A tile of so few blocks goes whole to the split where it begins: a merge would take longer.
  static constexpr int kMostWholeBlocks = 3;

  // Beginning and ending a segment takes as long as a few blocks, so none counts as less than this.
  static constexpr int kLeastCost = kMostWholeBlocks + 1;

  CUTE_DEVICE static int Cost(const SequenceWork& work) { return max(work.blocks, kLeastCost); }

  // This thread block's part of one pass over a sequence whose blocks start at `origin`.
  CUTE_DEVICE Segment Cut(const SequenceWork& work, int batch, int pass, int origin,
                          int size) const {
    const int begin = origin + pass * Cost(work);
    const bool is_whole = work.blocks <= kMostWholeBlocks;
    const int end = begin + (is_whole ? 1 : work.blocks);
    const int from = max(begin, Split() * size);
    const int blocks = min(end, Split() * size + size) - from;
    const int first_row = pass * arguments_.pass_rows.divisor + blockIdx.z * arguments_.tile_rows;
    const int rows = work.sequence.q_len * arguments_.group.divisor - first_row;
    const int first_split = begin / static_cast<uint32_t>(size);
    const int last_split = (end - 1) / static_cast<uint32_t>(size);
    return {.sequence = work.sequence,
            .key_blocks = {.batch = batch,
                           .kv_head = KvHead(),
                           .kv_begin = work.sequence.kv_begin,
                           .kv_len = work.sequence.kv_len,
                           .first_key = work.keys.begin + ((from - begin) << arguments_.key_bits),
                           .blocks = is_whole && blocks > 0 ? work.blocks : blocks},
            .end_key = work.keys.end,
            .first_row = first_row,
            .rows = min(rows, arguments_.tile_rows),
            .first_split = first_split,
            .splits = last_split - first_split + 1};
  }

  const DecodeArguments& arguments_;
  const int batch_;
};

}  // namespace kernelwire::cuda::hopper
