#pragma once

#include <cutlass/fast_math.h>

#include <cstdint>

#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/attention/hopper/block_ring.cuh"
#include "kernels/cuda/attention/hopper/operand_maps.h"

namespace kernelwire::cuda::hopper {

// The grid is [head sets, splits, tiles]. Thread blocks that differ only in their tile of query
// rows read the same keys at about the same time, so that all but one find them in L2.
//
// A head set is usually one KV head, whose keys the consumer warps divide among them. For many
// sequences it has a KV head for each warp, so that a thread block goes through fewer segments.
CUTE_DEVICE int HeadSet() { return blockIdx.x; }
CUTE_DEVICE int Split() { return blockIdx.y; }
CUTE_DEVICE int BlockInGrid() { return (blockIdx.z * gridDim.y + Split()) * gridDim.x + HeadSet(); }

// A thread block's unit of work: a tile of query rows, and those of its sequence's blocks of keys
// that fall into one split.
struct Segment {
  CUTE_DEVICE bool exists() const { return rows > 0; }

  Sequence sequence;
  KeyBlocks key_blocks;
  int32_t end_key;    // No row sees a key from here on.
  int32_t first_row;  // Among the head set's query rows in the sequence.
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
  CUTE_DEVICE bool has_head_per_warp() const { return kv_head_bits != 0; }
  CUTE_DEVICE int first_kv_head() const { return HeadSet() << kv_head_bits; }
  CUTE_DEVICE int block_keys() const { return 1 << key_bits; }

  CacheMaps cache;
  AttentionParams params;
  SequenceCheck check;
  cutlass::FastDivmod group;      // The query heads of a KV head.
  cutlass::FastDivmod set_heads;  // Those of a head set.
  int32_t kv_head_bits;           // Log2 of a head set's KV heads.
  int32_t key_bits;               // Log2 of a block's keys.
  cutlass::FastDivmod page_size;  // If it gathers rows.
  cutlass::FastDivmod pass_rows;  // The rows of one tile for each blockIdx.z.
  cutlass::FastDivmod splits;
  int32_t tile_rows;
  uint32_t key_mask;  // Rounds a key down to where a block may start.
  float scale;
  float softcap;
  float inverse_softcap;
  bool alters_scores;
  int32_t mask_bytes;   // Of an element.
  int32_t masked_keys;  // 0 without a mask.
  EvenSplits even;
  float* partials;
  Segment* unmerged;  // If a second kernel merges: kSharedTilesPerSplit for each thread block.
  uint32_t* counters;
  bool dependent;
  bool gathers_rows;  // Instead of loading boxes.
};

// A row of a tile: the query heads of a head set vary fastest, and then the queries.
struct PackedRow {
  CUTE_DEVICE PackedRow(const DecodeArguments& arguments, const Segment& segment, int row) {
    arguments.set_heads(query, head, segment.first_row + row);
    head += HeadSet() * arguments.set_heads.divisor;
  }

  int query;
  int head;
};

}  // namespace kernelwire::cuda::hopper
