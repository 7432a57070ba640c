#pragma once

#include <algorithm>
#include <cstdint>

#include "base/portable.h"
#include "kernels/common/attention/params.h"
#include "kernels/common/attention/rules.h"

namespace kernelwire::cuda::hopper {

// A thread block's unit of work: some query rows of one head, and the blocks of keys that they see.
struct Tile {
  KW_HOST_DEVICE bool exists() const { return blocks > 0; }
  KW_HOST_DEVICE bool Writes(int32_t row) const { return row >= 0 && row < sequence.q_rows; }

  Sequence sequence;
  int32_t batch = 0;
  int32_t head = 0;
  int32_t first_row = 0;  // In its sequence. The first tile may start below 0.
  int32_t first_key = 0;
  float scale = 0;
  int32_t blocks = 0;  // Rows that see no key still get one, all masked.
};

// The tile scheduler: numbers the tiles of a problem in the order in which they should start.
//
// Heads are taken in sections whose keys and values stay in L2 together. Within a section the last
// rows come first: under a causal mask they take longest, which leaves short tiles for the end.
template <int kTileRows, int kBlockKeys>
class Schedule {
 public:
  Schedule(const AttentionParams& params, int64_t section_bytes)
      : section_keys_(static_cast<int32_t>(
            section_bytes / BytesOf(params.k.type, params.head_dim + params.v_head_dim))),
        size_(params.q_heads * (params.ragged_q
                                    ? params.q_rows / kTileRows + params.batch
                                    : CeilDiv(params.q_rows, kTileRows) * params.batch)) {}

  KW_HOST_DEVICE int32_t size() const { return size_; }

  // A ragged batch leaves some numbers unused. Their tiles do not exist.
  KW_HOST_DEVICE Tile At(const AttentionParams& params, int32_t index) const {
    Tile tile;
    int32_t heads = params.q_heads;
    int32_t rows = params.q_rows;
    int32_t keys = params.max_kv_len;
    if (params.ragged_q) {
      tile.batch = FindSequence(params, index / heads);
      index -= FirstSlot(params, tile.batch) * heads;
      rows = params.sequences[tile.batch].q_rows;
      keys = params.sequences[tile.batch].kv_len;
    } else {
      heads *= params.batch;  // All sequences have as many tiles, so a section may span several.
    }
    const int32_t tiles_per_head = CeilDiv(rows, kTileRows);
    if (index >= heads * tiles_per_head) return tile;

    // Counting from the end puts the section that is short of heads first.
    const int32_t group = params.q_heads / params.kv_heads;
    const int32_t kv_heads = std::clamp(section_keys_ / std::max(keys, 1), 1, heads / group);
    const int32_t from_end = heads * tiles_per_head - 1 - index;
    const int32_t first_head = from_end / (kv_heads * group * tiles_per_head) * kv_heads * group;
    const int32_t section_heads = std::min(kv_heads * group, heads - first_head);
    const int32_t in_section = from_end - first_head * tiles_per_head;
    const int32_t head = first_head + in_section % section_heads;

    tile.batch += head / params.q_heads;
    tile.head = head % params.q_heads;
    tile.sequence = params.sequence(tile.batch);
    tile.first_row = in_section / section_heads * kTileRows - LeadingRows(rows);
    tile.scale = ScoreRules<>(params, tile.sequence, tile.batch, tile.head).scale();
    CoverKeys(params, tile);
    return tile;
  }

 private:
  // Tiles of a ragged sequence take the slots from this one on. There are always enough before the
  // next sequence's, so no prefix sum is needed.
  KW_HOST_DEVICE static int32_t FirstSlot(const AttentionParams& params, int32_t batch) {
    return params.sequences[batch].q_begin / kTileRows + batch;
  }

  KW_HOST_DEVICE static int32_t FindSequence(const AttentionParams& params, int32_t slot) {
    int32_t low = 0;
    for (int32_t high = params.batch; high - low > 1;) {
      const int32_t middle = low + (high - low) / 2;
      (FirstSlot(params, middle) <= slot ? low : high) = middle;
    }
    return low;
  }

  // A sequence that does not fill whole tiles needs padding rows. They cost least at its start,
  // where causal tiles are short, so they go there unless that misaligns the diagonal with the key
  // blocks.
  KW_HOST_DEVICE static int32_t LeadingRows(int32_t rows) {
    if constexpr (kTileRows % kBlockKeys == 0) return 0;
    return (RoundUp(rows, kTileRows) - rows) / 64 * 64;
  }

  KW_HOST_DEVICE static void CoverKeys(const AttentionParams& params, Tile& tile) {
    const int32_t first_row = std::max(tile.first_row, 0);
    const int32_t last_row = std::min(tile.first_row + kTileRows, tile.sequence.q_len) - 1;
    const KeyRange keys = VisibleKeys(params, tile.sequence, first_row, last_row);
    tile.blocks = 1;
    if (last_row < first_row || keys.empty()) return;
    tile.first_key = keys.begin / kBlockKeys * kBlockKeys;
    tile.blocks = CeilDiv(keys.end - tile.first_key, kBlockKeys);
  }

  int32_t section_keys_;
  int32_t size_;
};

}  // namespace kernelwire::cuda::hopper
