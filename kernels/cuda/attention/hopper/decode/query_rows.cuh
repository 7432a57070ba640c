#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/attention/rules.h"
#include "kernels/common/half_pair.h"
#include "kernels/cuda/attention/hopper/decode/arguments.cuh"
#include "kernels/cuda/attention/hopper/decode/config.cuh"
#include "kernels/cuda/attention/hopper/decode/fragments.cuh"

namespace kernelwire::cuda::hopper {

// A consumer thread's two rows of a tile: their queries, and all that turns their products with
// keys into scores. Each feature is tested once for a block of keys.
template <typename Config>
class QueryRows {
 public:
  using Scores = Accumulator<Config::kBlockKeys>;

  // Called by all the consumer warps.
  CUTE_DEVICE QueryRows(const DecodeArguments& arguments, const Segment& segment,
                        Config::Shared& shared)
      : arguments_(arguments),
        params_(arguments.params),
        segment_(segment),
        sequence_(segment.sequence),
        shared_(shared) {
    const int batch = segment.key_blocks.batch;
    float scale = arguments.scale;
    if (params_.k_scale.present()) scale *= PerHead(params_.k_scale, batch, KvHead());
    int heads[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // A row past the tile repeats the last, so that no load is conditional.
      const int row = TileRowOf(half);
      const auto [query, head] = PackedRow(arguments, segment, min(row, segment.rows - 1));
      Load(half, QueryOf(params_, segment, query, head));
      rows_[half] = {.query = row < segment.rows ? query : kAbsent, .scale = scale};
      heads[half] = head;
    }
    if (arguments.alters_scores) [[unlikely]] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Row& row = rows_[half];
        if (params_.alibi_slopes.present()) {
          row.slope = PerHead(params_.alibi_slopes, batch, heads[half]);
        }
        row.mask = static_cast<const char*>(params_.mask.data) +
                   params_.mask.Offset(batch, row.query, heads[half]) * arguments.mask_bytes;
      }
#pragma unroll 1
      for (int block = 0; block < kMaskBlocksAhead; ++block) {
        PrefetchMask(segment.key_blocks.first_key + block * Config::kBlockKeys);
      }
    }
    if (Config::kFp8 && params_.q.type != Config::kType) {
      rows_[0].scale *= RoundToFloat16<kPairs, 2>(queries_.words);
      rows_[1].scale *= RoundToFloat16<kPairs, 2>(queries_.words + 1);
    }
    if constexpr (Config::kIsWide) MoveQueriesToShared();
    plain_keys_ = {Uniform(VisibleKeys(params_, sequence_, sequence_.q_len - 1).begin),
                   Uniform(VisibleKeys(params_, sequence_, 0).end)};
  }

  CUTE_DEVICE const auto& queries() const {
    if constexpr (Config::kIsWide) {
      return shared_.queries[Uniform(Warp() / kWarpgroupWarps)];
    } else {
      return queries_;
    }
  }

  // Turns the products of the block that starts at `key` into scores.
  CUTE_DEVICE void Apply(int key, Scores& scores) const {
    scores.Scale(rows_[0].scale, rows_[1].scale);
    if (arguments_.alters_scores && key < sequence_.kv_len) [[unlikely]] {
      PrefetchMask(key + kMaskBlocksAhead * Config::kBlockKeys);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (rows_[half].query != kAbsent) Alter(half, key, scores);
      }
      __syncwarp();
    }
    if (key >= plain_keys_.begin && key + Config::kBlockKeys <= plain_keys_.end) [[likely]]
      return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const KeyRange visible = VisibleKeys(params_, sequence_, rows_[half].query);
      const KeyRange columns = {visible.begin - key - FirstColumn(),
                                visible.end - key - FirstColumn()};
      ForEach(half, [&](int i) {
        if (!columns.Contains(Scores::ColumnOf(i))) scores[i] = -INFINITY;
      });
    }
  }

  // Clears the probabilities that dropout drops.
  CUTE_DEVICE void Drop(int key, Scores& probabilities) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows_[half].query == kAbsent) continue;
      const PackedRow row(arguments_, segment_, Opaque(TileRowOf(half)));
      uint32_t kept = 0;
#pragma unroll
      for (int first = 0; first < Config::kBlockKeys; first += Dropout::kGroupKeys) {
        kept |= KeptOfDraw(params_, segment_, row, key + first + FirstColumn()) << first / 4;
      }
      ForEach(half, [&](int i) {
        if ((kept >> (i / 4 * 2 + i % 2) & 1) == 0) probabilities[i] = 0;
      });
    }
    __syncwarp();
  }

 private:
  static constexpr int kAbsent = -1;
  static constexpr int kMaskBlocksAhead = 2;
  static constexpr int kPairs = Config::kHeadDim / 8;

  struct Row {
    int query;
    float scale;
    float slope;
    const char* mask;
  };

  // Calls visit(index) for the thread's scores in one row.
  template <typename Visit>
  CUTE_DEVICE static void ForEach(int half, Visit visit) {
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      if (Scores::HalfOf(i) == half) visit(i);
    }
  }

  // Columns past head_dim repeat the first. They meet zeros.
  CUTE_DEVICE void Load(int half, const uint16_t* row) {
    const uint16_t* from = row + FirstColumn();
    const int columns = Opaque(params_.head_dim);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const int column = pair * 8 < columns ? pair * 8 : 0;
      queries_.words[2 * pair + half] = *reinterpret_cast<const uint32_t*>(from + column);
    }
  }

  CUTE_DEVICE void MoveQueriesToShared() {
    auto& tile = shared_.queries[Warp() / kWarpgroupWarps];
    Config::SyncConsumers();  // The last segment's products have ended.
#pragma unroll
    for (int i = 0; i < queries_.kWords; ++i) {
      reinterpret_cast<uint32_t*>(&tile.At(RowOf(i % 2), i / 2))[Lane() % 4] = queries_.words[i];
    }
    cute::tma_store_fence();
    Config::SyncConsumers();
  }

  // Brings the mask of the block that starts at `key` into L1. A prefetch would stop at L2.
  CUTE_DEVICE void PrefetchMask(int key) const {
    key += Lane() % 4 * (Config::kBlockKeys - 1) / 3;
    if (key >= arguments_.masked_keys) return;
    const int64_t offset = key * params_.mask.last_stride * arguments_.mask_bytes;
    for (const Row& row : rows_) {
      if (row.query == kAbsent) continue;
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, 1;"
                   :
                   : "r"(cute::cast_smem_ptr_to_uint(&shared_.unread)),
                     "l"(reinterpret_cast<uintptr_t>(row.mask + offset) & ~uintptr_t{3}));
    }
  }

  CUTE_DEVICE void Alter(int half, int key, Scores& scores) const {
    if (arguments_.softcap != 0) {
      ForEach(half, [&](int i) {
        scores[i] = arguments_.softcap * tanhf(scores[i] * arguments_.inverse_softcap);
      });
    }
    if (params_.alibi_slopes.present()) {
      const int distance = sequence_.q_position + rows_[half].query - key - FirstColumn();
      ForEach(half, [&](int i) {
        scores[i] -= rows_[half].slope * fabsf(static_cast<float>(distance - Scores::ColumnOf(i)));
      });
    }
    if (params_.mask.type == DataType::kBool) {
      Mask<uint8_t>(half, key, scores,
                    [](float score, uint8_t keeps) { return keeps != 0 ? score : -INFINITY; });
    } else if (params_.mask.type == DataType::kFloat32) {
      Mask<float>(half, key, scores, [](float score, float term) { return score + term; });
    } else if (params_.mask.present()) {
      Mask<uint16_t>(half, key, scores, [&](float score, uint16_t code) {
        return score + DecodeHalf(params_.mask.type, code);
      });
    }
  }

  template <typename Code, typename Combine>
  CUTE_DEVICE void Mask(int half, int key, Scores& scores, Combine combine) const {
    const auto* codes = reinterpret_cast<const Code*>(rows_[half].mask);
    const int first_key = Opaque(key + FirstColumn());
    const int kv_len = sequence_.kv_len;
    const int64_t stride = params_.mask.last_stride;
    if (stride == 1 && key + Config::kBlockKeys <= kv_len) {
      codes += first_key;
      return ForEach(half,
                     [&](int i) { scores[i] = combine(scores[i], codes[Scores::ColumnOf(i)]); });
    }
    ForEach(half, [&](int i) {
      scores[i] =
          combine(scores[i], codes[min(first_key + Scores::ColumnOf(i), kv_len - 1) * stride]);
    });
  }

  const DecodeArguments& arguments_;
  const AttentionParams& params_;
  const Segment& segment_;
  const Sequence& sequence_;
  Config::Shared& shared_;
  RegisterTile<Config::kType, Config::kHeadDim> queries_;
  Row rows_[2];
  KeyRange plain_keys_;  // Those that every row sees.
};

}  // namespace kernelwire::cuda::hopper
