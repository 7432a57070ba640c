#pragma once

// How the latent kernels divide a call among the SMs.
//
// A sequence's packed rows are its queries' heads, with the head varying fastest. A tile has 64 of
// them, and a work item is gridDim.x tiles with the keys that they see. The items' blocks of keys
// are laid end to end, and cut into gridDim.y equal splits. A thread block takes one tile of each
// item in one split, so the tiles of an item meet the same keys in L2.

#include <cstdint>

#include "kernels/common/attention/rules.h"
#include "kernels/common/attention/sequences.h"
#include "kernels/common/indexing/extent.h"
#include "kernels/cuda/attention/hopper/latent/latent.h"
#include "kernels/cuda/attention/split_merge.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"

namespace kernelwire::cuda::hopper::latent {

struct alignas(16) WorkItem {
  int32_t blocks;  // 0 if it has no rows. Rows that see no key get one, all masked.
  int32_t end;     // Where its last block ends, among those of all items.
  KeyRange keys;
  Sequence sequence;
  int32_t batch;
  int32_t first_row;
};

// What a tile got from one split of its keys. The rows are normalized, and of the output's type.
struct PartialTile {
  uint16_t rows[kLatentTileRows][kLatentValueHeadDim];
  SoftmaxState states[kLatentTileRows];
};

struct WorkList {
  const WorkItem* items;
  int32_t split_size;  // In blocks.
};

// Of both kernels.
struct Arguments {
  AttentionParams params;
  SequenceCheck check;
  Extent heads;
  Extent page_size;
  CacheHint cache_hint;
  int32_t item_count;
  // The work list in scratch.
  int32_t* split_size;
  WorkItem* items;
  // Two for each thread block: for the item that its split continues, and for the one that it
  // leaves unfinished.
  PartialTile* partials;
};

struct PackedRow {
  // Of `row` of this thread block's tile.
  CUTE_DEVICE PackedRow(const Arguments& arguments, const WorkItem& item, int row) {
    uint32_t packed = item.first_row + blockIdx.x * kLatentTileRows + row;
    head = arguments.heads.Take(packed);
    query = packed;
  }

  // Where it starts in q, o or lse.
  CUTE_DEVICE int64_t Offset(const AttentionTensor& tensor, const WorkItem& item) const {
    return tensor.Offset(item.batch, item.sequence.q_begin + query, head);
  }

  int query;
  int head;
};

// How many rows of this thread block's tile are written. It may be negative.
CUTE_DEVICE int RowsOfTile(const Arguments& arguments, const WorkItem& item) {
  const int first_row = item.first_row + blockIdx.x * kLatentTileRows;
  return min(item.sequence.q_rows * arguments.params.q_heads - first_row, kLatentTileRows);
}

// The blocks of one item that fall into one split.
struct Segment {
  CUTE_DEVICE int first_key() const { return item.keys.begin + first_block * kLatentBlockKeys; }
  CUTE_DEVICE bool is_whole() const { return blocks == item.blocks; }

  const WorkItem& item;
  int first_block;
  int blocks;  // Not positive if there are none.
};

// Of this thread block's tile, in `split`.
CUTE_DEVICE PartialTile& PartialOf(const Arguments& arguments, int split, bool starts_item) {
  return arguments.partials[(split * gridDim.x + blockIdx.x) * 2 + starts_item];
}

// This thread block's split. Whole warps call every method.
class Split {
 public:
  CUTE_DEVICE Split(const Arguments& arguments, const WorkList& list)
      : list_(list), count_(arguments.item_count) {}

  CUTE_DEVICE int size() const { return list_.split_size; }
  CUTE_DEVICE int begin() const { return blockIdx.y * size(); }
  CUTE_DEVICE int end() const { return begin() + size(); }

  // The first item that ends after `position`, or their count. Each round of loads narrows the
  // search 32 times.
  CUTE_DEVICE int Find(int position) const {
    int first = 0;
    for (int step = 1 << (31 - __clz((count_ - 1) | 1)) / 5 * 5; step > 0; step /= 32) {
      const int64_t last = first + int64_t{step} * (Lane() + 1) - 1;
      const bool passed = last < count_ && list_.items[last].end <= position;
      first += step * __popc(__ballot_sync(~0U, passed));
    }
    return Uniform(first);
  }

  CUTE_DEVICE Segment SegmentOf(uint32_t index) const {
    const WorkItem& item = list_.items[index];
    const int start = item.end - item.blocks;
    const int first_block = Uniform(max(begin() - start, 0));
    return {item, first_block, Uniform(min(end() - start, item.blocks)) - first_block};
  }

  template <typename Visit>
  CUTE_DEVICE void ForEachSegment(Visit visit) const {
#pragma unroll 1
    for (uint32_t index = Find(begin()); index < count_; ++index) {
      if (const Segment segment = SegmentOf(index); segment.blocks > 0) visit(segment);
      if (Uniform(list_.items[index].end) >= end()) return;
    }
  }

 private:
  // References, so that they take no registers between segments.
  const WorkList& list_;
  const int& count_;
};

}  // namespace kernelwire::cuda::hopper::latent
