#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/few_rows/products.cuh"

namespace kernelwire::cuda::hopper::few_rows {

// A warp's attention over a segment's blocks so far: an online softmax and its output, transposed.
// As in OnlineSoftmax, the reference score lags a row's maximum, and so soon stops moving.
template <typename Config>
class Result {
 public:
  using Scores = Products<Config>::Scores;
  using Output = Products<Config>::Output;

  CUTE_DEVICE Result() {
    for (float& reference : references_) reference = -INFINITY;
  }

  // Replaces scores by their probabilities.
  CUTE_DEVICE void Softmax(Scores& scores) {
    float maxima[kSides];
    for (float& maximum : maxima) maximum = -INFINITY;
    Scores::ForEach(
        [&](int i, int side) { maxima[side] = fmaxf(maxima[side], scores.at[i][side]); });
    bool exceeds = false;
#pragma unroll
    for (int side = 0; side < kSides; ++side) exceeds |= Exceeds(maxima[side], side);
    if (__any_sync(~0U, exceeds)) Raise(maxima);
    Scores::ForEach([&](int i, int side) {
      const float origin = references_[side] == -INFINITY ? 0 : references_[side];
      sums_[side] += scores.at[i][side] = DecodeSoftmax::Ratio(scores.at[i][side], origin);
    });
  }

  CUTE_DEVICE Output& output() { return output_; }

  // Called once, after the last block.
  CUTE_DEVICE void AddUpSums() {
    Scores::Reduce(sums_, [](float a, float b) { return a + b; });
  }

  CUTE_DEVICE void StorePartial(int rows, Config::Row* to) const {
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      if (Output::Row(side) >= rows) continue;
      typename Config::Row& row = to[Output::Row(side)];
      row.state = {references_[side], sums_[side]};
#pragma unroll
      for (int i = 0; i < Output::kCount; ++i) {
        row.output[Products<Config>::FirstOutputColumn() + Products<Config>::OutputColumn(i)] =
            output_.at[i][side];
      }
    }
  }

  // For a segment that has all the keys of its tile.
  CUTE_DEVICE void StoreFinal(const Arguments& arguments, const Config::Slot& segment) const {
    const int first = Opaque(Products<Config>::FirstOutputColumn());
    const int columns = arguments.params.v_head_dim - first;
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      if (Output::Row(side) >= segment.rows) continue;
      FinalRow row = segment.targets[Output::Row(side)].Finish(
          arguments.params, {references_[side], sums_[side]}, Lane() < 4);
      row.data += first;
#pragma unroll
      for (int i = 0; i < Output::kCount; i += 2) {
        const uint32_t pair = row.Encode(output_.at[i][side], output_.at[i + 1][side]);
        for (const int half : {0, 1}) {
          const int column = Products<Config>::OutputColumn(i + half);
          if (column < columns) row.Store(column, pair >> 16 * half);
        }
      }
    }
  }

 private:
  static constexpr int kSides = Scores::kSides;
  static constexpr float kSlack = 5;

  CUTE_DEVICE bool Exceeds(float score, int side) const {
    return score - references_[side] > kSlack;
  }

  CUTE_DEVICE void Raise(float (&maxima)[kSides]) {
    float factors[kSides];
    Scores::Reduce(maxima, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      // Each row decides for itself, so that its result does not depend on the other rows.
      const bool moves = Exceeds(maxima[side], side);
      factors[side] = moves ? DecodeSoftmax::Ratio(references_[side], maxima[side]) : 1;
      sums_[side] *= factors[side];
      references_[side] = moves ? maxima[side] : references_[side];
    }
    Output::ForEach([&](int i, int side) { output_.at[i][side] *= factors[side]; });
  }

  Output output_;
  float references_[kSides];
  float sums_[kSides] = {};  // Over this lane's keys.
};

}  // namespace kernelwire::cuda::hopper::few_rows
