#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "kernels/common/attention/rules.h"
#include "kernels/cuda/attention/hopper/decode/few_rows/products.cuh"

namespace kernelwire::cuda::hopper::few_rows {

// A segment's queries, and all that turns their products with keys into scores. Rows past the tile
// repeat its last.
template <typename Config>
class QueryRows {
 public:
  using Scores = Products<Config>::Scores;
  // Where this lane's share of its query in each fragment starts.
  using Sources = std::array<const uint16_t*, Config::kFragments>;

  CUTE_DEVICE explicit QueryRows(const Arguments& arguments)
      : arguments_(arguments), params_(arguments.params) {}

  CUTE_DEVICE const auto& queries() const { return queries_; }

  CUTE_DEVICE PackedRow RowOf(const Segment& segment, int row) const {
    return {arguments_, segment, min(row, segment.rows - 1)};
  }

  CUTE_DEVICE const uint16_t* Locate(const Segment& segment, PackedRow row) const {
    return QueryOf(params_, segment, row.query, row.head) + Columns::Of(0);
  }

  // Starts to load the next segment's queries, while this one's last scores are still to be made.
  // Columns past head_dim stay 0.
  CUTE_DEVICE void Load(const Sources& from) {
    const int columns = Opaque(params_.head_dim - Columns::Of(0));
#pragma unroll
    for (int n = 0; n < Config::kFragments; ++n) {
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const int column = Columns::Of(pair) - Columns::Of(0);
        asm volatile("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p ld.global.b32 %0, [%1]; }"
                     : "+r"(queries_[n][pair])
                     : "l"(from[n] + column), "r"(column), "r"(columns));
      }
    }
  }

  CUTE_DEVICE void Begin(const Segment& segment) {
    float scale = arguments_.scale;
    if (params_.k_scale.present()) {
      scale *= PerHead(params_.k_scale, segment.key_blocks.batch, segment.key_blocks.kv_head);
    }
    for (float& of_side : scales_) of_side = scale;
    if (Config::kFp8 && params_.q.type != Config::kType) {
#pragma unroll
      for (int n = 0; n < Config::kFragments; ++n) {
        const float factor = RoundToFloat16<kPairs>(queries_[n]);
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          scales_[2 * n + side] *= __shfl_sync(~0U, factor, Scores::Row(side) * 4);
        }
      }
    }
  }

  // What ALiBi and the mask add to the scores of the block that starts at `key`. These loads are
  // meant to overlap the block's own.
  CUTE_DEVICE Scores Bias(const Segment& segment, int key) const {
    Scores bias;
    if (!arguments_.alters_scores || key >= segment.end_key) [[likely]] {
      return bias;
    }
    const int batch = segment.key_blocks.batch;
    PackedRow rows[kSides];
#pragma unroll
    for (int side = 0; side < kSides; ++side) rows[side] = RowOf(segment, Scores::Row(side));
    if (params_.mask.present()) LoadMask(segment, rows, key, bias);
    if (params_.alibi_slopes.present()) {
      Scores::ForEach([&](int i, int side) {
        const int distance =
            segment.sequence.q_position + rows[side].query - key - Scores::Index(i);
        bias.at[i][side] -= PerHead(params_.alibi_slopes, batch, rows[side].head) *
                            fabsf(static_cast<float>(distance));
      });
    }
    return bias;
  }

  // Turns the products of the block that starts at `key` into scores.
  CUTE_DEVICE void Apply(const Config::Slot& segment, int key, const Scores& bias,
                         Scores& scores) const {
    Scores::ForEach([&](int i, int side) { scores.at[i][side] *= scales_[side]; });
    if (arguments_.alters_scores) [[unlikely]] {
      if (arguments_.softcap != 0) {
        Scores::ForEach([&](int i, int side) {
          float& score = scores.at[i][side];
          score = arguments_.softcap * tanhf(score * arguments_.inverse_softcap);
        });
      }
      Scores::ForEach([&](int i, int side) {
        const float term = bias.at[i][side];
        scores.at[i][side] = term == -INFINITY ? term : scores.at[i][side] + term;
      });
    }
    Scores::ForEach([&](int i, int side) {
      const KeyRange visible = segment.visible[Scores::Row(side)];
      if (!visible.Contains(key + Scores::Index(i))) scores.at[i][side] = -INFINITY;
    });
  }

  // Clears the probabilities that dropout drops. A lane's keys are every second of one draw.
  CUTE_DEVICE void Drop(const Segment& segment, int key, Scores& probabilities) const {
    uint32_t kept = 0;
#pragma unroll 1
    for (int side = 0; side < kSides; ++side) {
      const int lane = OpaqueThread() % kWarpSize;
      const PackedRow row = RowOf(segment, Scores::Row(side, lane));
      kept |= KeptOfDraw(params_, segment, row, key + lane / 4) << side * Dropout::kDrawKeys;
    }
    Scores::ForEach([&](int i, int side) {
      if ((kept >> (side * Dropout::kDrawKeys + 2 * i) & 1) == 0) probabilities.at[i][side] = 0;
    });
  }

 private:
  using Columns = ColumnOrder<Config::kFp8>;
  static constexpr int kPairs = Config::kHeadDim / 8;
  static constexpr int kSides = Scores::kSides;

  CUTE_DEVICE void LoadMask(const Segment& segment, const PackedRow (&rows)[kSides], int key,
                            Scores& bias) const {
    const AttentionTensor& mask = params_.mask;
    int64_t offsets[kSides];
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      offsets[side] = mask.Offset(segment.key_blocks.batch, rows[side].query, rows[side].head);
    }
    const auto load = [&](const auto* codes, auto decode) {
      Scores::ForEach([&](int i, int side) {
        const int64_t column = min(key + Scores::Index(i), segment.end_key - 1);
        bias.at[i][side] = decode(codes[offsets[side] + column * mask.last_stride]);
      });
    };
    if (mask.type == DataType::kBool) {
      load(static_cast<const uint8_t*>(mask.data),
           [](uint8_t keeps) { return keeps != 0 ? 0 : -INFINITY; });
    } else if (mask.type == DataType::kFloat32) {
      load(static_cast<const float*>(mask.data), [](float term) { return term; });
    } else {
      load(static_cast<const uint16_t*>(mask.data),
           [&](uint16_t code) { return DecodeHalf(mask.type, code); });
    }
  }

  const Arguments& arguments_;
  const AttentionParams& params_;
  Products<Config>::Queries queries_ = {};
  float scales_[kSides];
};

}  // namespace kernelwire::cuda::hopper::few_rows
