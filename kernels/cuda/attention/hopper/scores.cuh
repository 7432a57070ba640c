#pragma once

// Masking and score modifiers (see rules.h), applied to an accumulator of scores.

#include <cmath>

#include "kernels/common/attention/rules.h"
#include "kernels/cuda/attention/hopper/online_softmax.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

// A positive scale keeps the maximum where it is, so the softmax can fold it into its exponent.
// Any other has to be applied first.
CUTE_DEVICE bool Folds(float scale) { return scale > 0; }
CUTE_DEVICE float FoldedScale(float scale) { return (Folds(scale) ? scale : 1) * kLog2E; }

// The keys that need no masking or modifier for any of these rows.
CUTE_DEVICE KeyRange PlainKeys(const AttentionParams& params, const Sequence& sequence,
                               int first_row, int last_row, float scale) {
  return {Uniform(VisibleKeys(params, sequence, last_row).begin),
          Uniform(Folds(scale) ? VisibleKeys(params, sequence, first_row).end : 0)};
}

// Sets the scores of keys outside each row's window, or past the sequence, to -infinity. The block
// starts at `key`, and the thread's two rows are the sequence's `rows`.
template <int kKeys>
CUTE_DEVICE void HideKeys(const AttentionParams& params, const Sequence& sequence, int2 rows,
                          KeyRange plain_keys, int key, Accumulator<kKeys>& scores) {
  const int first_key = key + FirstColumn();
  const KeyRange visible[2] = {VisibleKeys(params, sequence, rows.x),
                               VisibleKeys(params, sequence, rows.y)};
  if (key + kKeys > plain_keys.end) {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      if (scores.ColumnOf(i) >= visible[scores.HalfOf(i)].end - first_key) scores[i] = -INFINITY;
    }
  }
  if (key < plain_keys.begin) {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      if (scores.ColumnOf(i) < visible[scores.HalfOf(i)].begin - first_key) scores[i] = -INFINITY;
    }
  }
}

}  // namespace kernelwire::cuda::hopper
