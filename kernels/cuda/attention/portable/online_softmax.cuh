#pragma once

#include <array>
#include <cstdint>
#include <numbers>

#include "kernels/common/attention/dropout.h"
#include "kernels/common/attention/rules.h"
#include "kernels/common/half_pair.h"
#include "kernels/common/scalar_math.h"
#include "kernels/cuda/attention/portable/query_tile.cuh"
#include "kernels/cuda/attention/split_merge.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda {

// The softmax of a warp's 16 kRowTiles rows, over keys that come 16 kKeyTiles at a time. For each
// such block call Adjust, Raise, Drop and TakeProbabilities. All lanes take part in every call.
template <int kQueryRows, int kRowTiles, int kKeyTiles>
class OnlineSoftmax {
 public:
  using Scores = Accumulator<kRowTiles, kKeyTiles>;
  using PerRow = std::array<float, Scores::kRows>;

  __device__ __forceinline__ OnlineSoftmax(const AttentionParams& params,
                                           const QueryTile<kQueryRows>& tile, int32_t first_row)
      : params_(params), tile_(tile), first_row_(first_row) {
    // A positive scale commutes with the maximum, so it can wait for the exponent's multiply.
    const float scale = scale_of_scores();
    is_plain_ = !AltersScores(params) && scale > 0;
    to_log2_ = (is_plain_ ? scale : 1) * std::numbers::log2e_v<float>;
#pragma unroll
    for (float& max : max_) max = kHidden;
  }

  // Applies masks and biases to q x k. Returns the largest of this lane's scores in each row.
  __device__ __forceinline__ PerRow Adjust(Scores& scores, int32_t first_key) const {
    if (!is_plain_) Alter(scores, first_key);
    if (CrossesEdge(first_key)) Hide(scores, first_key);
    PerRow maxima;
    scores.ForEach(
        [&](float score, int r, int c) { maxima[r] = c == 0 ? score : fmaxf(maxima[r], score); });
    return maxima;
  }

  // Raises the reference score to `maxima`, and rescales the accumulators. The reference may lag
  // while that is harmless, so after the first blocks this rarely does anything.
  template <typename Output>
  __device__ __forceinline__ void Raise(const PerRow& maxima, Output& output) {
    constexpr float kHeadroomBits = 8;
    bool overflows = false;
#pragma unroll
    for (int r = 0; r < Scores::kRows; ++r) {
      overflows |= (maxima[r] - max_[r]) * to_log2_ > kHeadroomBits;
    }
    if (__any_sync(~0U, overflows) == 0) return;

    PerRow factors;
#pragma unroll
    for (int r = 0; r < Scores::kRows; ++r) {
      const float max = fmaxf(max_[r], QuadMax(maxima[r]));
      factors[r] = max == kHidden ? 1 : QuickExp2((max_[r] - max) * to_log2_);
      max_[r] = max;
      sum_[r] *= factors[r];
    }
    output.ForEach([&](float& element, int r, int /*c*/) { element *= factors[r]; });
  }

  // Applies dropout: a dropped score counts toward its row's sum, and is then masked. It comes
  // before TakeProbabilities, so that no branch separates that from p x v.
  __device__ __forceinline__ void Drop(Scores& scores, int32_t first_key) {
    static_assert(Scores::kColumns <= 32 && (kKeyTiles == 1 || kKeyTiles % 2 == 0));
    if (params_.dropout == 0) return;
    std::array<uint32_t, Scores::kRows> kept = {};
#pragma unroll
    for (int r = 0; r < Scores::kRows; ++r) {
      const QueryRow row = tile_.Row(OpaqueFirstRow() + Scores::Row(r));
      const Dropout dropout(params_, tile_.batch, row.head);
#pragma unroll 1
      for (int c = 0; c < Scores::kColumns; c += Dropout::kDrawKeys) {
        kept[r] |= dropout.KeptOfDraw(row.query, first_key + Scores::Column(c)) << c;
      }
    }
    scores.ForEach([&](float& score, int r, int c) {
      const bool keeps = (kept[r] >> c & 1) != 0;
      sum_[r] += Probability(keeps ? kHidden : score, r);
      score = keeps ? score : kHidden;
    });
  }

  // One tile of the probabilities, not yet normalized, as the left operand of a product. It adds
  // them to the rows' sums, so take each tile once.
  template <DataType kType>
  __device__ __forceinline__ MmaFragment TakeProbabilities(const Scores& scores, int row_tile,
                                                           int key_tile) {
    MmaFragment probabilities;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = 2 * row_tile + i % 2;
      const int c = 4 * key_tile + i / 2 * 2;
      const float first = Probability(scores.at[r][c], r);
      const float second = Probability(scores.at[r][c + 1], r);
      sum_[r] += first + second;
      probabilities.words[i] = EncodePair<kType>(first, second);
    }
    return probabilities;
  }

  // The same for one of them, in float32.
  __device__ __forceinline__ float TakeProbability(const Scores& scores, int r, int c) {
    const float probability = Probability(scores.at[r][c], r);
    sum_[r] += probability;
    return probability;
  }

  // The sum of each row's probabilities, over this warp's keys.
  __device__ __forceinline__ PerRow Sums() const {
    PerRow sums;
#pragma unroll
    for (int r = 0; r < Scores::kRows; ++r) sums[r] = QuadSum(sum_[r]);
    return sums;
  }

  // The lanes of a quad share the work of ending its rows. This is the one that falls to this lane.
  __device__ __forceinline__ static int OwnRow() { return Lane() % Scores::kRows; }

  __device__ __forceinline__ SoftmaxState OwnState(const PerRow& sums) const {
    SoftmaxState state;
#pragma unroll
    for (int r = 0; r < Scores::kRows; ++r) {
      if (r == OwnRow()) state = {max_[r], sums[r]};
    }
    if (is_plain_) state.reference *= scale_of_scores();
    return state;
  }

 private:
  static constexpr float kHidden = ScoreRules<>::kHidden;

  // It subtracts before it multiplies: a fused multiply-add would leave a rounding error that, for
  // huge scores, overflows the probabilities.
  __device__ __forceinline__ float Probability(float score, int r) const {
    return QuickExp2((score - (max_[r] == kHidden ? 0 : max_[r])) * to_log2_);
  }

  __device__ __forceinline__ ScoreRules<> rules(int32_t head) const {
    return {params_, tile_.sequence, tile_.batch, head};
  }
  // It is the same for all heads of a KV head.
  __device__ __forceinline__ float scale_of_scores() const {
    return rules(tile_.Row(0).head).scale();
  }

  // For rare paths, or the compiler would keep all that follows from it in registers between
  // blocks.
  __device__ __forceinline__ int32_t OpaqueFirstRow() const {
    int32_t row = first_row_;
    asm volatile("" : "+r"(row));
    return row;
  }

  // Whether a window or the length hides any of the block's scores.
  __device__ __forceinline__ bool CrossesEdge(int32_t first_key) const {
    const auto visible = [&](int row) {
      return VisibleKeys(params_, tile_.sequence, tile_.Row(first_row_ + row).query);
    };
    return first_key < visible(16 * kRowTiles - 1).begin ||
           first_key + 16 * kKeyTiles > visible(0).end;
  }

  __device__ __forceinline__ void Hide(Scores& scores, int32_t first_key) const {
    // Counted from this lane's first column, each of its columns is a constant.
    const int32_t origin = first_key + Scores::Column(0);
    const int32_t first_row = OpaqueFirstRow();
    scores.ForEach([&](float& score, int r, int c) {
      const KeyRange keys =
          VisibleKeys(params_, tile_.sequence, tile_.Row(first_row + Scores::Row(r)).query);
      const int column = 8 * (c / 2) + c % 2;
      if (column < keys.begin - origin || column >= keys.end - origin) score = kHidden;
    });
  }

  // Tests each feature once, so that the loads of a mask are in flight together. Many scores go
  // through rolled loops, over a copy in local memory: unrolled, these would dwarf the main loop.
  __device__ __forceinline__ void Alter(Scores& scores, int32_t first_key) const {
    constexpr int kUnrolled = Scores::kRows * Scores::kColumns <= 32 ? Scores::kColumns : 2;
    const float scale = scale_of_scores();
    // In the order of mma's registers, or else the main loop would have to shuffle them.
    float copy[Scores::kColumns / 2][Scores::kRows][2];
    const auto staged = [&](int r, int c) -> float& { return copy[c / 2][r][c % 2]; };
    scores.ForEach([&](float score, int r, int c) { staged(r, c) = score * scale; });
    const int32_t first_row = OpaqueFirstRow();
    const auto apply = [&](auto rule) {
#pragma unroll kUnrolled
      for (int c = 0; c < Scores::kColumns; ++c) {
        const int32_t key = min(first_key + Scores::Column(c), tile_.sequence.kv_len - 1);
#pragma unroll
        for (int r = 0; r < Scores::kRows; ++r) {
          const QueryRow row = tile_.Row(first_row + Scores::Row(r));
          staged(r, c) =
              rule(rules(row.head), staged(r, c), min(row.query, tile_.sequence.q_len - 1), key);
        }
      }
    };
    using Rules = const ScoreRules<>&;
    if (params_.softcap != 0)
      apply([](Rules rules, float score, int, int) { return rules.Cap(score); });
    if (params_.alibi_slopes.present()) {
      apply(
          [](Rules rules, float score, int row, int key) { return rules.Alibi(score, row, key); });
    }
    const auto mask = [](Rules rules, float score, int row, int key) {
      return rules.Mask(score, row, key);
    };
    // NOLINTBEGIN(bugprone-branch-clone): in each branch the compiler knows the mask's type.
    if (params_.mask.type == DataType::kBool) {
      apply(mask);
    } else if (params_.mask.type == DataType::kFloat32) {
      apply(mask);
    } else if (params_.mask.present()) {
      apply(mask);
    }
    // NOLINTEND(bugprone-branch-clone)
    scores.ForEach([&](float& score, int r, int c) { score = staged(r, c); });
  }

  const AttentionParams& params_;
  const QueryTile<kQueryRows>& tile_;
  int32_t first_row_;  // In the tile.
  bool is_plain_;      // Whether scores stay as q x k, unscaled.
  float to_log2_;
  PerRow max_;
  PerRow sum_ = {};  // Of this lane's probabilities only.
};

}  // namespace kernelwire::cuda
