#pragma once

#include <algorithm>
#include <cstdint>

#include "base/portable.h"
#include "kernels/common/attention/params.h"
#include "kernels/common/attention/rules.h"
#include "kernels/common/indexing/extent.h"

namespace kernelwire::cuda::hopper {

inline constexpr int kWarpRows = 16;

// What one consumer warp computes: kWarpRows consecutive queries of one head. At either end of a
// sequence, some or all of them are padding.
struct WarpTile {
  int32_t head = 0;
  int32_t first_row = 0;
};

// A thread block's unit of work: consecutive warp tiles of one KV head, and the blocks of keys that
// they see. Warp tiles are numbered by rows and then by head, so the query heads that share keys
// share a tile, and a few queries fill it.
struct alignas(16) Tile {
  KW_HOST_DEVICE bool exists() const { return blocks > 0; }
  KW_HOST_DEVICE bool Writes(int32_t row) const { return row >= 0 && row < sequence.q_rows; }

  Sequence sequence;
  int32_t batch = 0;
  int32_t kv_head = 0;
  int32_t first_warp_tile = 0;  // The first tile may start below 0.
  int32_t first_key = 0;
  float scale = 0;
  int32_t blocks = 0;  // Rows that see no key still get one, all masked.
  int32_t split = 0;
};

// Numbers the tiles of a problem in the order in which they should start.
//
// KV heads are taken in sections whose keys and values stay in L2 together. Within a section the
// last rows come first: under a causal mask they take longest, which leaves short tiles for the
// end. With split-KV there are several tiles for the same rows, each with a part of their keys.
template <int kTileRows, int kBlockKeys>
class Schedule {
 public:
  static constexpr int kWarps = kTileRows / kWarpRows;

  Schedule(const AttentionParams& params, int64_t section_bytes, int splits = 1)
      : group_(params.q_heads / params.kv_heads),
        kv_heads_(params.kv_heads),
        splits_(splits),
        section_keys_(static_cast<int32_t>(
            section_bytes / BytesOf(params.k.type, params.head_dim + params.v_head_dim))) {}

  // Whether all sequences have as many tiles. They are then numbered together, so that a section
  // may span several. Otherwise each sequence's tiles follow those of the one before.
  KW_HOST_DEVICE static bool IsEven(const AttentionParams& params) {
    return !params.ragged_q && params.least_queries == 0;
  }

  // The most tiles that the call can have, which is exact if IsEven.
  KW_HOST_DEVICE int32_t MostTiles(const AttentionParams& params) const {
    const int32_t parts = params.kv_heads * splits();
    if (!params.ragged_q) return params.batch * parts * TilesPerHead(params.q_rows);
    const int64_t warp_tiles = (params.q_rows / kWarpRows + params.batch) * group_.size();
    return parts * (static_cast<int32_t>(warp_tiles / kWarps) + params.batch);
  }

  KW_HOST_DEVICE int32_t TilesOf(const AttentionParams& params, const Sequence& sequence) const {
    if (sequence.q_len < params.least_queries) return 0;
    return params.kv_heads * splits() * TilesPerHead(sequence.q_rows);
  }

  // Where a tile of the call is, if IsEven. Fill completes it.
  KW_HOST_DEVICE Tile At(const AttentionParams& params, int32_t index) const {
    return Locate(0, params.batch * params.kv_heads, params.q_rows, params.max_kv_len, index);
  }

  // The same for a tile of one sequence.
  KW_HOST_DEVICE Tile At(const AttentionParams& params, int32_t batch, const Sequence& sequence,
                         int32_t index) const {
    return Locate(batch, params.kv_heads, sequence.q_rows, sequence.kv_len, index);
  }

  // Gives a tile its sequence, and the blocks of keys that its rows see.
  KW_HOST_DEVICE void Fill(const AttentionParams& params, const Sequence& sequence,
                           Tile& tile) const {
    tile.sequence = sequence;
    tile.scale = static_cast<float>(params.scale);
    if (const AttentionTensor& scales = params.k_scale; scales.present()) {
      tile.scale *= static_cast<float*>(scales.data)[scales.Offset(tile.batch, 0, tile.kv_head)];
    }
    const int32_t first_row = std::max(WarpTileOf(tile, 0).first_row, 0);
    const int32_t end_row =
        std::min(WarpTileOf(tile, kWarps - 1).first_row + kWarpRows, sequence.q_len);
    Cover(tile,
          first_row < end_row ? VisibleKeys(params, sequence, first_row, end_row - 1) : KeyRange{});
  }

  KW_HOST_DEVICE WarpTile WarpTileOf(const Tile& tile, int warp) const {
    const int32_t number = tile.first_warp_tile + warp;
    const int32_t first_head = tile.kv_head * group();
    if (number < 0) return {.head = first_head, .first_row = -kWarpRows};
    auto row_tile = static_cast<uint32_t>(number);
    const auto head = static_cast<int32_t>(group_.Take(row_tile));
    return {.head = first_head + head, .first_row = static_cast<int32_t>(row_tile) * kWarpRows};
  }

  // Drops the tile's blocks that lie outside `keys`.
  KW_HOST_DEVICE static void Narrow(Tile& tile, KeyRange keys) {
    keys.begin = std::max(keys.begin, tile.first_key);
    keys.end = std::min(keys.end, tile.first_key + tile.blocks * kBlockKeys);
    Cover(tile, keys);
  }

  // Drops the blocks of the other splits. One that gets none computes no row.
  KW_HOST_DEVICE void Split(Tile& tile) const {
    if (splits() == 1) return;
    auto share = static_cast<uint32_t>(tile.blocks + splits() - 1);
    splits_.Take(share);
    const auto first = static_cast<int32_t>(share) * tile.split;
    if (first < tile.blocks) {
      tile.first_key += first * kBlockKeys;
      tile.blocks = std::min(tile.blocks - first, static_cast<int32_t>(share));
    } else {
      tile.sequence.q_len = 0;
      tile.blocks = 1;
    }
  }

 private:
  KW_HOST_DEVICE int32_t splits() const { return static_cast<int32_t>(splits_.size()); }
  KW_HOST_DEVICE int32_t group() const { return static_cast<int32_t>(group_.size()); }
  KW_HOST_DEVICE int32_t WarpTilesPerHead(int32_t rows) const {
    return CeilDiv(rows, kWarpRows) * group();
  }
  KW_HOST_DEVICE int32_t TilesPerHead(int32_t rows) const {
    return CeilDiv(WarpTilesPerHead(rows), kWarps);
  }

  // A tile of `heads` KV heads of this size, which begin with those of sequence `first_batch`.
  KW_HOST_DEVICE Tile Locate(int32_t first_batch, uint32_t heads, int32_t rows, uint32_t keys,
                             uint32_t index) const {
    Tile tile;
    if (splits() > 1) tile.split = static_cast<int32_t>(splits_.Take(index));

    // Counting from the end puts the section that is short of heads first.
    const uint32_t tiles_per_head = TilesPerHead(rows);
    uint32_t head = heads * tiles_per_head - 1 - index;
    uint32_t in_head = 0;
    if (tiles_per_head > 1) {
      const uint32_t per_section = std::clamp(section_keys_ / std::max(keys, 1U), 1U, heads);
      const uint32_t first_head = head / (per_section * tiles_per_head) * per_section;
      const uint32_t section_heads = std::min(per_section, heads - first_head);
      const uint32_t in_section = head - first_head * tiles_per_head;
      head = first_head + in_section % section_heads;
      in_head = in_section / section_heads;
    }

    tile.kv_head = static_cast<int32_t>(kv_heads_.Take(head));
    tile.batch = first_batch + static_cast<int32_t>(head);
    tile.first_warp_tile = static_cast<int32_t>(in_head) * kWarps - LeadingWarpTiles(rows);
    return tile;
  }

  // A sequence that does not fill whole tiles needs padding. It costs least at the start, where
  // causal tiles are short, so it goes there unless that misaligns the diagonal with the key
  // blocks.
  KW_HOST_DEVICE int32_t LeadingWarpTiles(int32_t rows) const {
    if constexpr (kTileRows % kBlockKeys == 0) return 0;
    return (TilesPerHead(rows) * kWarps - WarpTilesPerHead(rows)) / 4 * 4;
  }

  KW_HOST_DEVICE static void Cover(Tile& tile, KeyRange keys) {
    tile.blocks = 1;
    if (keys.empty()) return;
    tile.first_key = keys.begin / kBlockKeys * kBlockKeys;
    tile.blocks = CeilDiv(keys.end - tile.first_key, kBlockKeys);
  }

  Extent group_;  // The query heads of a KV head.
  Extent kv_heads_;
  Extent splits_;
  uint32_t section_keys_;
};

}  // namespace kernelwire::cuda::hopper
