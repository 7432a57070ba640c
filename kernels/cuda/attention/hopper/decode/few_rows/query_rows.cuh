#pragma once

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

  CUTE_DEVICE explicit QueryRows(const Arguments& arguments)
      : arguments_(arguments), params_(arguments.params) {}

  CUTE_DEVICE const auto& queries() const { return queries_; }

  // The row whose query this lane helps to hold.
  CUTE_DEVICE PackedRow MyRow(const Segment& segment) const { return RowOf(segment, Lane() / 4); }

  // Where this lane's share of it starts.
  CUTE_DEVICE const uint16_t* Locate(const Segment& segment, PackedRow row) const {
    return QueryOf(params_, segment, row.query, row.head) + Columns::Of(0);
  }

  // Starts to load the next segment's queries, while this one's last scores are still to be made.
  // Columns past head_dim stay 0.
  CUTE_DEVICE void Load(const uint16_t* from) {
    const int columns = Opaque(params_.head_dim);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      asm volatile("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p ld.global.b32 %0, [%1]; }"
                   : "+r"(queries_[pair])
                   : "l"(from + (Columns::Of(pair) - Columns::Of(0))), "r"(pair * 8), "r"(columns));
    }
  }

  CUTE_DEVICE void Begin(const Segment& segment) {
    float scale = arguments_.scale;
    if (params_.k_scale.present()) {
      scale *= PerHead(params_.k_scale, segment.key_blocks.batch, segment.key_blocks.kv_head);
    }
    scales_[0] = scales_[1] = scale;
    if (Config::kFp8 && params_.q.type != Config::kType) {
      const float factor = RoundToFloat16<kPairs>(queries_);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        scales_[side] *= __shfl_sync(~0U, factor, Scores::Row(side) * 4);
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
    const PackedRow rows[2] = {RowOf(segment, Scores::Row(0)), RowOf(segment, Scores::Row(1))};
    if (params_.mask.present()) {
      const int64_t offsets[2] = {params_.mask.Offset(batch, rows[0].query, rows[0].head),
                                  params_.mask.Offset(batch, rows[1].query, rows[1].head)};
      LoadMask(offsets, key, segment.end_key, bias);
    }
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
  CUTE_DEVICE void Apply(const WarpSegment& segment, int key, const Scores& bias,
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
    const KeyRange visible[2] = {segment.visible[Scores::Row(0)], segment.visible[Scores::Row(1)]};
    Scores::ForEach([&](int i, int side) {
      if (!visible[side].Contains(key + Scores::Index(i))) scores.at[i][side] = -INFINITY;
    });
  }

 private:
  using Columns = ColumnOrder<Config::kFp8>;
  static constexpr int kPairs = Config::kHeadDim / 8;

  CUTE_DEVICE PackedRow RowOf(const Segment& segment, int row) const {
    return {arguments_, segment, min(row, segment.rows - 1)};
  }

  CUTE_DEVICE void LoadMask(const int64_t (&offsets)[2], int key, int end_key, Scores& bias) const {
    const AttentionTensor& mask = params_.mask;
    const auto load = [&](const auto* codes, auto decode) {
      Scores::ForEach([&](int i, int side) {
        const int64_t column = min(key + Scores::Index(i), end_key - 1);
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
  float scales_[2];
};

}  // namespace kernelwire::cuda::hopper::few_rows
