#pragma once

#include <algorithm>
#include <cstdint>

#include "base/portable.h"
#include "kernels/common/attention/params.h"
#include "kernels/cuda/attention/hopper/prefill/split_kv.h"
#include "kernels/cuda/attention/hopper/prefill/tiling.h"
#include "kernels/cuda/attention/hopper/schedule.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

// The time of a score, relative to the long tiling of its head_dim.
inline constexpr double kShortCost = 1.25;
inline constexpr double kTallCost = 1.1;

// Whether a call that two kernels share is likely to be decode steps and a prompt. Tokens that
// divide evenly are more likely sequences of one length, such as drafts to verify.
inline bool LooksMixed(const AttentionParams& params) {
  return params.ragged_q && params.least_queries > 0 && params.q_rows % params.batch != 0;
}

// What the choice of a tiling depends on: the sizes of a call's mean sequence.
class MeanSequence {
 public:
  explicit MeanSequence(const AttentionParams& params) {
    // Of a mixed batch this kernel gets only the prompts, which count as one.
    const int64_t batch = LooksMixed(params) ? 1 : params.batch;
    const int64_t tokens = params.q_rows - (params.batch - batch);
    const int64_t queries = params.ragged_q ? CeilDiv(tokens, batch) : tokens;
    const bool has_ragged_keys =
        params.ragged_q && params.page_table == nullptr && params.k.outer_stride == 0;
    kv_heads_ = batch * params.kv_heads;
    rows_ = RoundUp(queries, kWarpRows) * (params.q_heads / params.kv_heads);
    keys_ = has_ragged_keys ? params.max_kv_len / params.batch : params.max_kv_len;
    window_keys_ = queries + params.window_left + params.window_right;
    likely_scores_ = LikelyScores(params);
  }

  int64_t rows() const { return rows_; }
  int64_t keys() const { return keys_; }
  // An estimate of the scores that the whole call computes.
  double likely_scores() const { return likely_scores_; }

  // The scores of all KV heads in the smallest tiles, if no window hid any.
  double padded_scores() const {
    return static_cast<double>(kv_heads_ * RoundUp(rows_, 64)) * static_cast<double>(keys_);
  }

  // Whether a KV head takes most of one tile, and one block of keys.
  bool JustFits(const Tiling& tiling) const {
    return rows_ > tiling.rows() / 2 && rows_ <= tiling.rows() && keys_ <= tiling.block_keys;
  }

  // The ways to split the keys that give idle SMs work.
  int Splits(const Tiling& tiling, const Launch& launch) const {
    const int64_t keys = std::min(keys_, window_keys_);
    if (keys < kLeastKeysToSplit) return 1;
    const int64_t fit = launch.multiprocessors * tiling.blocks_per_sm / Tiles(tiling);
    return static_cast<int>(std::clamp<int64_t>(fit, 1, keys / kLeastSplitKeys));
  }

  // Whether the tiling would leave half of the SMs idle, even with split-KV.
  bool HasFewTiles(const Tiling& tiling, const Launch& launch) const {
    return 2 * Tiles(tiling) * Splits(tiling, launch) <= launch.multiprocessors;
  }

  // The scores that a KV head costs, padding included.
  double Scores(const Tiling& tiling) const {
    return static_cast<double>(RoundUp(rows_, tiling.rows())) *
           static_cast<double>(RoundUp(keys_, tiling.block_keys) + kTileOverheadKeys);
  }

  bool Prefers(const Tiling& short_tiling, const Tiling& long_tiling, const Launch& launch) const {
    return kShortCost * Scores(short_tiling) < Scores(long_tiling) ||
           HasFewTiles(long_tiling, launch);
  }

 private:
  // Starting and ending a tile takes about as long as this many keys.
  static constexpr int kTileOverheadKeys = 64;
  // How many keys a sequence is taken to have for each query, at most, if its length is tensor
  // data. A cache's capacity says little.
  static constexpr double kMostKeysPerQuery = 8;

  static double LikelyScores(const AttentionParams& params) {
    const double rows = static_cast<double>(params.q_rows) * (params.ragged_q ? 1 : params.batch);
    const double queries = rows / params.batch;
    double keys = params.max_kv_len;
    if (params.sequences != nullptr) keys = std::min(keys, kMostKeysPerQuery * queries);
    if (params.window_right == 0) keys -= std::min(keys, queries) / 2;
    return rows * params.q_heads * std::min(keys, 1.0 + params.window_left + params.window_right);
  }

  int64_t Tiles(const Tiling& tiling) const {
    return std::max<int64_t>(kv_heads_ * CeilDiv(rows_, tiling.rows()), 1);
  }

  int64_t kv_heads_;  // Of all sequences.
  int64_t rows_;      // Of a KV head.
  int64_t keys_;
  int64_t window_keys_;  // The most that the window shows to its queries.
  double likely_scores_;
};

}  // namespace kernelwire::cuda::hopper
