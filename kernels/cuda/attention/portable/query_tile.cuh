#pragma once

// How the portable kernels divide their work. A sequence's packed rows are its queries' heads that
// share one KV head, with the head varying fastest. A block takes a tile of those rows, so a decode
// step reads each key once. If the tiles are too few to fill the GPU, several blocks split a tile's
// keys, and a second launch merges their results.

#include <algorithm>
#include <cstdint>

#include "kernels/common/attention/rules.h"
#include "kernels/common/indexing/extent.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {

// Keys are split at multiples of this, which every kernel's blocks of keys divide.
inline constexpr int kSplitKeys = 128;

// A partial row has its normalized output in float32, and then its SoftmaxState.
KW_HOST_DEVICE constexpr int PartialRowFloats(int v_head_dim) { return v_head_dim + 4; }

struct KeySplits {
  int most = 1;     // The grid's height. With 1, there are no partial rows.
  float usual = 1;  // Of a sequence of the batch's mean length.
  int least_keys = kSplitKeys;
  AttentionTensor partials;  // Indexed like o, with a partial row for each split.
};

struct TileArguments {
  AttentionParams params;
  Extent group;  // The query heads of a KV head.
  Extent page_size;
  KeySplits splits;
  int64_t first_tile = 0;
};

// Numbers the tiles of one KV head. Ragged sequence b starts at slot first_row / tile_rows + b,
// which leaves room for all its tiles without a prefix sum, at the cost of some empty slots.
KW_HOST_DEVICE int64_t SlotsPerKvHead(const AttentionParams& params, int tile_rows) {
  const int64_t rows = int64_t{params.q_rows} * (params.q_heads / params.kv_heads);
  return params.ragged_q ? rows / tile_rows + params.batch
                         : CeilDiv(rows, tile_rows) * params.batch;
}

// The packed rows that a sequence has on average.
inline int64_t MeanPackedRows(const AttentionParams& params) {
  const int64_t rows = int64_t{params.q_rows} * (params.q_heads / params.kv_heads);
  return params.ragged_q ? CeilDiv(rows, params.batch) : rows;
}

struct QueryRow {
  int32_t query;  // In its sequence.
  int32_t head;
};

// This block's work.
template <int kRows>
class QueryTile {
 public:
  // Blocks start in the order of their index. Late rows come first, since under a causal mask they
  // take longest, and only a few heads run at once, so that their keys stay in L2.
  __device__ __forceinline__ explicit QueryTile(const TileArguments& arguments)
      : group_(arguments.group) {
    constexpr int kHeadsAtOnce = 8;
    const AttentionParams& params = arguments.params;
    const int64_t slots = SlotsPerKvHead(params, kRows);
    int64_t index = arguments.first_tile + blockIdx.x;
    const auto first_head = static_cast<int32_t>(index / (slots * kHeadsAtOnce)) * kHeadsAtOnce;
    const int32_t heads = min(kHeadsAtOnce, params.kv_heads - first_head);
    index -= first_head * slots;
    kv_head = first_head + static_cast<int32_t>(index % heads);

    int64_t first_row = FindSequence(params, slots - 1 - index / heads) * kRows;
    sequence = params.sequence(batch);
    first_member_ = static_cast<int32_t>(group_.Take(first_row));
    first_query_ = static_cast<int32_t>(first_row);
    if (first_query_ < sequence.q_len) {
      const int32_t last_query = min(Row(kRows - 1).query, sequence.q_len - 1);
      keys = VisibleKeys(params, sequence, first_query_, last_query);
      if (arguments.splits.most > 1) KeepOwnKeys(params, arguments.splits);
    }
  }

  // Whether there is nothing to write.
  __device__ __forceinline__ bool empty() const { return first_query_ >= sequence.q_rows; }

  __device__ __forceinline__ QueryRow Row(int row) const {
    uint32_t queries = first_member_ + row;
    const uint32_t member = group_.Take(queries);
    return {first_query_ + static_cast<int32_t>(queries),
            kv_head * static_cast<int32_t>(group_.size()) + static_cast<int32_t>(member)};
  }

  // Where `row` starts in q, o or lse.
  __device__ __forceinline__ int64_t RowOffset(const AttentionTensor& tensor, QueryRow row) const {
    return tensor.Offset(batch, sequence.q_begin + row.query, row.head);
  }

  int32_t batch = 0;
  int32_t kv_head = 0;
  Sequence sequence;
  KeyRange keys;  // Those of this split that any of its rows may see.

 private:
  // Sets `batch`, and returns which of its tiles `slot` is.
  __device__ __forceinline__ int64_t FindSequence(const AttentionParams& params, int64_t slot) {
    if (!params.ragged_q) {
      const int64_t tiles = CeilDiv(params.q_rows * group_.size(), kRows);
      batch = static_cast<int32_t>(slot / tiles);
      return slot - batch * tiles;
    }
    const auto first_slot = [&](int32_t of) {
      return params.sequence(of).q_begin * group_.size() / kRows + of;
    };
    for (int32_t end = params.batch; end - batch > 1;) {
      const int32_t middle = batch + (end - batch) / 2;
      (first_slot(middle) <= slot ? batch : end) = middle;
    }
    return slot - first_slot(batch);
  }

  // A sequence is split in proportion to its real length, so that uneven batches balance. The
  // blocks that it has no use for get no keys.
  __device__ __forceinline__ void KeepOwnKeys(const AttentionParams& params,
                                              const KeySplits& splits) {
    const auto length = [&](const Sequence& of) -> uint32_t {
      const KeyRange seen = VisibleKeys(params, of, 0, of.q_len - 1);
      return of.q_len > 0 ? CeilDiv(seen.end - seen.begin, kSplitKeys) : 0;
    };
    float share = 1;
    if (params.sequences != nullptr) {
      uint32_t total = 0;
      for (int32_t first = 0; first < params.batch; first += kWarpSize) {
        if (first + Lane() < params.batch) total += length(params.sequences[first + Lane()]);
      }
      // Unlike shuffles, this shows the compiler that all lanes will loop over the same keys.
      total = max(__reduce_add_sync(~0U, total), 1U);
      share = __fdividef(static_cast<float>(length(sequence)) * static_cast<float>(params.batch),
                         static_cast<float>(total));
    }
    const int32_t first = keys.begin / kSplitKeys;
    const int32_t units = CeilDiv(keys.end, kSplitKeys) - first;
    const int32_t useful = min((keys.end - keys.begin) / splits.least_keys, splits.most);
    const int32_t parts = max(min(static_cast<int32_t>(splits.usual * share + 0.1F), useful), 1);
    const auto start = [&](int32_t part) {
      const int32_t unit = first + min(part, parts) * units / parts;
      return min(max(unit * kSplitKeys, keys.begin), keys.end);
    };
    const auto split = static_cast<int32_t>(blockIdx.y);
    keys = {start(split), start(split + 1)};
  }

  const Extent& group_;
  int32_t first_query_ = 0;
  int32_t first_member_ = 0;  // Which head of the group row 0 is.
};

// A kernel whose block takes a QueryTile<rows>.
struct TileKernel {
  void (*function)(TileArguments arguments);
  int rows;
  int threads;
  int shared_bytes;
};

// Splits the keys if that pays and launch.scratch has room.
cudaError_t LaunchTiles(const TileKernel& kernel, const AttentionParams& params,
                        const PortableLaunch& launch);

}  // namespace kernelwire::cuda
