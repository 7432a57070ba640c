#pragma once

#include <cstdint>

#include "base/portable.h"
#include "kernels/common/attention/params.h"
#include "kernels/cuda/attention/hopper/prefill/tiling.h"
#include "kernels/cuda/attention/hopper/schedule.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

// What the choice of a tiling depends on: the sizes of a call's mean sequence.
class MeanSequence {
 public:
  explicit MeanSequence(const AttentionParams& params) {
    // Of a mixed batch this kernel gets only the prompts, which count as one.
    const int64_t batch = params.ragged_q && params.least_queries > 0 ? 1 : params.batch;
    const int64_t queries = params.ragged_q ? CeilDiv(params.q_rows, batch) : params.q_rows;
    const bool has_ragged_keys =
        params.ragged_q && params.page_table == nullptr && params.k.outer_stride == 0;
    kv_heads_ = batch * params.kv_heads;
    rows_ = RoundUp(queries, kWarpRows) * (params.q_heads / params.kv_heads);
    keys_ = has_ragged_keys ? params.max_kv_len / batch : params.max_kv_len;
  }

  // Whether a KV head takes most of one tile, and one block of keys.
  bool JustFits(const Tiling& tiling) const {
    return rows_ > tiling.rows() / 2 && rows_ <= tiling.rows() && keys_ <= tiling.block_keys;
  }

  // Whether the tiling would leave half of the SMs idle.
  bool HasFewTiles(const Tiling& tiling, const Launch& launch) const {
    return 2 * kv_heads_ * CeilDiv(rows_, tiling.rows()) <= launch.multiprocessors;
  }

  // The scores that a KV head costs, padding included.
  double Scores(const Tiling& tiling) const {
    return static_cast<double>(RoundUp(rows_, tiling.rows())) *
           static_cast<double>(RoundUp(keys_, tiling.block_keys) + kTileOverheadKeys);
  }

 private:
  // Starting and ending a tile takes about as long as this many keys.
  static constexpr int kTileOverheadKeys = 64;

  int64_t kv_heads_;  // Of all sequences.
  int64_t rows_;      // Of a KV head.
  int64_t keys_;
};

}  // namespace kernelwire::cuda::hopper
