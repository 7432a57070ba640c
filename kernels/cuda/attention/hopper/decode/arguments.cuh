#pragma once

#include <cutlass/fast_math.h>

#include <cstdint>

#include "kernels/common/attention/dropout.h"
#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/attention/hopper/block_ring.cuh"
#include "kernels/cuda/attention/hopper/operand_maps.h"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper {

// The unit of work: a tile of query rows, and those of its sequence's blocks of keys that fall into
// one split.
struct Segment {
  CUTE_DEVICE bool exists() const { return rows > 0; }

  Sequence sequence;
  KeyBlocks key_blocks;
  int32_t end_key;    // No row sees a key from here on.
  int32_t first_row;  // Among the KV head's query rows in the sequence.
  int32_t rows;
  int32_t first_split;  // Of those that the tile is spread over.
  int32_t splits;
};

// A split shares at most two tiles with others: one that began before it, and one that goes on.
inline constexpr int kSharedTilesPerSplit = 2;

// What the host can tell of the splits if no tensor holds the keys' lengths.
struct EvenSplits {
  int32_t first_key = 0;
  cutlass::FastDivmod sequence_blocks = 1;
  int32_t size = 0;
  int32_t prefetched_blocks = 0;  // Of each split. None if it cannot.
};

struct DecodeArguments {
  CUTE_DEVICE int block_keys() const { return 1 << key_bits; }
  CUTE_DEVICE void AwaitInputs() const {
    if (!overlaps_prefill) AwaitEarlierKernels();
  }

  CacheMaps cache;
  AttentionParams params;
  SequenceCheck check;
  cutlass::FastDivmod group;  // The query heads of a KV head.
  int32_t key_bits;           // Log2 of a block's keys.
  cutlass::FastDivmod page_size;
  cutlass::FastDivmod pass_rows;  // Of the tiles that are worked on side by side.
  cutlass::FastDivmod splits;
  int32_t tile_rows;
  uint32_t key_mask = ~0U;  // Rounds a key down to where a block may start.
  float scale;
  float softcap;
  float inverse_softcap;
  bool alters_scores;
  bool drops;
  int32_t mask_bytes;   // Of an element.
  int32_t masked_keys;  // 0 without a mask.
  EvenSplits even;
  float* partials;
  Segment* unmerged;  // If there are several splits: kSharedTilesPerSplit for each thread block.
  bool starts_early;  // Whether to schedule and prefetch before the previous kernel has ended.
  // Whether the previous kernel works on other sequences of the call, and has waited for the
  // inputs.
  bool overlaps_prefill;
  bool copies_halves;  // Whether rows of FP8 are aligned to, or a multiple of, only 8 bytes.
  bool gathers_rows;   // Instead of loading boxes.
};

// A row of a tile: the query heads of a KV head vary fastest, and then the queries.
struct PackedRow {
  PackedRow() = default;
  CUTE_DEVICE PackedRow(const DecodeArguments& arguments, const Segment& segment, int row) {
    arguments.group(query, head, segment.first_row + row);
    head += segment.key_blocks.kv_head * arguments.group.divisor;
  }

  int query;
  int head;
};

CUTE_DEVICE const uint16_t* QueryOf(const AttentionParams& params, const Segment& segment,
                                    int query, int head) {
  return static_cast<const uint16_t*>(params.q.data) +
         params.q.Offset(segment.key_blocks.batch, segment.sequence.q_begin + query, head);
}

// As Dropout::KeptOfDraw. With dropout, blocks of keys start with or halve a group.
CUTE_DEVICE uint32_t KeptOfDraw(const AttentionParams& params, const Segment& segment,
                                PackedRow row, int key) {
  return Dropout(params, segment.key_blocks.batch, row.head).KeptOfDraw(row.query, key);
}

CUTE_DEVICE float PerHead(const AttentionTensor& values, int batch, int head) {
  return static_cast<const float*>(values.data)[values.Offset(batch, 0, head)];
}

}  // namespace kernelwire::cuda::hopper
