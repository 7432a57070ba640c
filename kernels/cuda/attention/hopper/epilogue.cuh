#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/attention/rules.h"
#include "kernels/cuda/attention/hopper/schedule.h"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

// Transposes the 4 x 4 words of a quad, so that each lane gets 8 neighbouring columns.
CUTE_DEVICE uint4 TransposeQuad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; ++bit) {
    const bool upper = (Lane() & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const uint32_t received = __shfl_xor_sync(~0U, upper ? words[i] : words[i | bit], bit);
      words[i] = upper ? received : words[i];
      words[i | bit] = upper ? words[i | bit] : received;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// Whether a row only has to be divided by its sum of probabilities, which is far quicker than
// ScoreRules::Finish.
CUTE_DEVICE bool HasPlainFinish(const AttentionParams& params) {
  return !params.lse.present() && !params.sinks.present() && !params.v_scale.present() &&
         params.dropout == 0;
}

CUTE_DEVICE float PlainFactor(float sum) { return sum == 0 ? 0 : __fdividef(1, sum); }

// The normalization factors of a thread's two rows: 0 for a row that is padding or saw no key. Also
// writes their log-sum-exp, if it is wanted.
template <typename Softmax>
CUTE_DEVICE float2 FinishRows(const AttentionParams& params, const Tile& tile, int row,
                              const Softmax& softmax) {
  float sums[2] = {softmax.Sum(0), softmax.Sum(1)};
  if (row >= tile.sequence.q_len) sums[0] = 0;
  if (row + 8 >= tile.sequence.q_len) sums[1] = 0;
  if (HasPlainFinish(params)) return {PlainFactor(sums[0]), PlainFactor(sums[1])};

  // Even lanes finish the upper row, and odd lanes the lower.
  const bool lower = Lane() % 2 != 0;
  const ScoreRules<> rules(params, tile.sequence, tile.batch, tile.head);
  const auto [factor, lse] =
      rules.Finish(Softmax::ToNatural(lower ? softmax.Reference(1) : softmax.Reference(0)),
                   lower ? sums[1] : sums[0]);
  row += lower ? 8 : 0;
  if (params.lse.present() && Lane() % 4 < 2 && tile.Writes(row)) {
    const int64_t index = params.lse.Offset(tile.batch, tile.sequence.q_begin + row, tile.head);
    static_cast<float*>(params.lse.data)[index] = lse;
  }
  const float scale = factor * rules.v_scale();
  return {__shfl_sync(~0U, scale, 0, 4), __shfl_sync(~0U, scale, 1, 4)};
}

// Normalizes and writes a warpgroup's rows, which start at `first_row`. They go straight from
// registers, so that shared memory is all for keys and values.
template <DataType kType, typename Softmax, int kHeadDim>
CUTE_DEVICE void WriteRows(const AttentionParams& params, const Tile& tile, int first_row,
                           const Softmax& softmax, Accumulator<kHeadDim>& output) {
  const int row = first_row + RowOf(0);
  const int first_column = Lane() % 4 * 8;
  auto* const first = static_cast<uint16_t*>(params.o.data) + first_column +
                      params.o.Offset(tile.batch, tile.sequence.q_begin + row, tile.head);
  const int columns[2] = {tile.Writes(row) ? params.v_head_dim - first_column : 0,
                          tile.Writes(row + 8) ? params.v_head_dim - first_column : 0};
  const float2 scales = FinishRows(params, tile, row, softmax);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float scale = half == 0 ? scales.x : scales.y;
    const uint32_t kept_bits = scale == 0 ? 0 : ~0U;  // An unused row's accumulators may be NaN.
    uint16_t* const to = first + half * 8 * params.o.row_stride;
#pragma unroll
    for (int column = 0; column < kHeadDim; column += 32) {
      uint32_t words[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int i = column / 2 + word * 4 + half * 2;
        words[word] = EncodePair<kType>(output[i] * scale, output[i + 1] * scale) & kept_bits;
      }
      const uint4 unit = TransposeQuad(words);
      if (column < columns[half]) *reinterpret_cast<uint4*>(to + column) = unit;
    }
  }
}

}  // namespace kernelwire::cuda::hopper
