#pragma once

#include <cstdint>

#include "kernels/common/attention/rules.h"
#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/hopper/block_ring.cuh"

namespace kernelwire::cuda::hopper {

// The blocks of one sequence that fall into one split.
struct Segment {
  // The splits that its sequence is spread over.
  CUTE_DEVICE int FirstSplit() const { return sequence_begin / split_size; }
  CUTE_DEVICE int LastSplit() const { return (sequence_end - 1) / split_size; }

  Sequence sequence;
  KeyBlocks key_blocks;
  int32_t sequence_begin;  // Among the blocks of all sequences.
  int32_t sequence_end;
  int32_t split_size;
};

CUTE_DEVICE int KvHead() { return blockIdx.x; }
CUTE_DEVICE int Split() { return blockIdx.y; }
// Among the KV head's query rows. Blocks that differ only in this read the same keys at about the
// same time, so that all but one find them in L2.
CUTE_DEVICE int FirstRow() { return blockIdx.z * kDecodeTileRows; }

// Split-KV scheduling. Lays the visible key blocks of all sequences end to end, and cuts them into
// equal splits, however the lengths differ. Each thread block takes one split of one KV head, so
// the heads of a key are read at about the same time.
//
// Every warp works this out for itself, 32 sequences at a time, before it can load anything. A lone
// warp runs only some 300 instructions a microsecond, so this path is kept short.
template <int kBlockKeys>
class SplitKv {
 public:
  CUTE_DEVICE SplitKv(const AttentionParams& params, const SequenceCheck& check)
      : params_(params), check_(check) {}

  // Called by a whole warp.
  template <typename Visit>
  CUTE_DEVICE void ForEachSegment(Visit visit) const {
    Extent mine = Measure(Lane());
    uint32_t total = mine.blocks;
#pragma unroll 1
    for (int batch = 32 + Lane(); batch < params_.batch; batch += 32)
      total += Measure(batch).blocks;
    const int size = (__reduce_add_sync(~0U, total) + gridDim.y - 1) / gridDim.y;
    const int begin = Split() * size;
    const int end = begin + size;

#pragma unroll 1
    for (int first = 0, passed = 0;; mine = Measure(first + Lane())) {
      const int my_end = passed + SumUpToLane(mine.blocks);
      uint32_t lanes = __ballot_sync(~0U, min(my_end, end) > max(my_end - mine.blocks, begin));
#pragma unroll 1
      for (; lanes != 0; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const auto theirs = [&](int value) { return __shfl_sync(~0U, value, lane); };
        Segment segment{.sequence = {.q_len = theirs(mine.sequence.q_len),
                                     .kv_len = theirs(mine.sequence.kv_len),
                                     .q_position = theirs(mine.sequence.q_position)},
                        .sequence_begin = theirs(my_end - mine.blocks),
                        .sequence_end = theirs(my_end),
                        .split_size = size};
        const int skipped = max(begin - segment.sequence_begin, 0);
        segment.key_blocks = {
            .batch = first + lane,
            .kv_head = KvHead(),
            .kv_len = segment.sequence.kv_len,
            .first_key = theirs(mine.first_key) + skipped * kBlockKeys,
            .blocks = min(segment.sequence_end, end) - segment.sequence_begin - skipped};
        visit(segment);
      }
      first += 32;
      passed = __shfl_sync(~0U, my_end, 31);
      if (first >= params_.batch || passed >= end) return;
    }
  }

 private:
  struct Extent {
    Sequence sequence;
    int first_key = 0;
    int blocks = 0;
  };

  // A sequence that sees no key still has a block, all masked, so that its output gets written.
  CUTE_DEVICE Extent Measure(int batch) const {
    if (batch >= params_.batch) return {};
    const Sequence sequence = check_.Clamped(batch);
    const KeyRange keys = VisibleKeys(params_, sequence, 0, params_.q_rows - 1);
    const uint32_t first_key = static_cast<uint32_t>(keys.begin) / kBlockKeys * kBlockKeys;
    const int blocks = (keys.end - first_key + kBlockKeys - 1) / kBlockKeys;
    return {sequence, static_cast<int>(first_key), max(blocks, 1)};
  }

  CUTE_DEVICE static int SumUpToLane(int sum) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int lower = __shfl_up_sync(~0U, sum, distance);
      if (Lane() >= distance) sum += lower;
    }
    return sum;
  }

  const AttentionParams& params_;
  const SequenceCheck& check_;
};

}  // namespace kernelwire::cuda::hopper
