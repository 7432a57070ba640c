#pragma once

#include <cmath>
#include <cstdint>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/common/attention/rules.h"
#include "kernels/cuda/attention/hopper/schedule.h"
#include "kernels/cuda/attention/hopper/score_mods.cuh"
#include "kernels/cuda/attention/split_merge.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

// To global memory. The compiler would split some plain stores into words.
CUTE_DEVICE void StoreUnit(void* to, uint4 unit) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(unit.x), "r"(unit.y), "r"(unit.z), "r"(unit.w)
               : "memory");
}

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
CUTE_DEVICE float2 FinishRows(const AttentionParams& params, const Tile& tile, QueryRow upper,
                              const Softmax& softmax) {
  int row = upper.query;
  float sums[2] = {softmax.Sum(0), softmax.Sum(1)};
  if (row >= tile.sequence.q_len) sums[0] = 0;
  if (row + 8 >= tile.sequence.q_len) sums[1] = 0;
  if (HasPlainFinish(params)) [[likely]] {
    return {PlainFactor(sums[0]), PlainFactor(sums[1])};
  }

  // Even lanes finish the upper row, and odd lanes the lower.
  const bool lower = Lane() % 2 != 0;
  const ScoreRules<> rules(params, tile.sequence, tile.batch, upper.head);
  const auto [factor, lse] =
      rules.Finish(Softmax::ToNatural(lower ? softmax.Reference(1) : softmax.Reference(0)),
                   lower ? sums[1] : sums[0]);
  row += lower ? 8 : 0;
  if (params.lse.present() && Lane() % 4 < 2 && tile.Writes(row)) {
    const int64_t index = params.lse.Offset(tile.batch, tile.sequence.q_begin + row, upper.head);
    static_cast<float*>(params.lse.data)[index] = lse;
  }
  const float scale = factor * rules.v_scale();
  return {__shfl_sync(~0U, scale, 0, 4), __shfl_sync(~0U, scale, 1, 4)};
}

// The same for rows that have seen one split of their keys. They are only divided by their sums,
// which go to `states` for the merge.
template <typename Softmax>
CUTE_DEVICE float2 SuspendRows(const AttentionTensor& states, const Tile& tile, QueryRow upper,
                               const Softmax& softmax) {
  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = upper.query + 8 * half;
    SoftmaxState state{Softmax::ToNatural(softmax.Reference(half)), softmax.Sum(half)};
    if (row >= tile.sequence.q_len) state = {};
    factors[half] = PlainFactor(state.sum);
    if (Lane() % 4 != 0 || !tile.Writes(row)) continue;
    const int64_t index = states.Offset(tile.batch, tile.sequence.q_begin + row, upper.head);
    static_cast<SoftmaxState*>(states.data)[index] = state;
  }
  return {factors[0], factors[1]};
}

// Elements i and i + 1 of the output, times their row's factor. An unused row may hold NaN.
template <DataType kType, int kHeadDim>
CUTE_DEVICE uint32_t NormalizedPair(Accumulator<kHeadDim>& output, int i, float2 factors) {
  const float factor = output.HalfOf(i) == 0 ? factors.x : factors.y;
  return factor == 0 ? 0 : EncodePair<kType>(output[i] * factor, output[i + 1] * factor);
}

// Normalizes and writes a warp's rows, of which this thread has `upper` and the one 8 below. They
// go straight from registers, so that shared memory is all for keys and values.
template <DataType kType, int kHeadDim>
CUTE_DEVICE void WriteRows(const AttentionParams& params, const Tile& tile, QueryRow upper,
                           float2 factors, Accumulator<kHeadDim>& output) {
  const int row = upper.query;
  const int first_column = Lane() % 4 * 8;
  auto* const first = static_cast<uint16_t*>(params.o.data) + first_column +
                      params.o.Offset(tile.batch, tile.sequence.q_begin + row, upper.head);
  const int columns[2] = {tile.Writes(row) ? params.v_head_dim - first_column : 0,
                          tile.Writes(row + 8) ? params.v_head_dim - first_column : 0};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint16_t* const to = first + half * 8 * params.o.row_stride;
#pragma unroll
    for (int column = 0; column < kHeadDim; column += 32) {
      uint32_t words[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        words[word] = NormalizedPair<kType>(output, column / 2 + word * 4 + half * 2, factors);
      }
      const uint4 unit = TransposeQuad(words);
      if (column < columns[half]) StoreUnit(to + column, unit);
    }
  }
}

using OutputBuffer = SharedTile<kWarpRows, kPanelBytes>;

// The same through the warp's own buffer, which takes far fewer instructions. TMA then writes the
// rows while the warp goes on.
template <DataType kType>
CUTE_DEVICE void StageRows(const AttentionParams& params, const CUtensorMap& map, const Tile& tile,
                           WarpTile own, float2 factors, Accumulator<64>& output,
                           OutputBuffer& buffer) {
  cute::tma_store_wait<0>();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < output.kSize; i += 8) {
    uint32_t words[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      words[word] = NormalizedPair<kType>(output, i + 2 * word, factors);
    }
    auto& unit = reinterpret_cast<cute::uint128_t&>(buffer.At(Lane() % 16, i / 4 + Lane() / 16));
    cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], unit);
  }
  // Without Uniform, the assembler would take the whole consumer for divergent.
  const int rows = Uniform(own.first_row >= 0 ? tile.sequence.q_rows - own.first_row : 0);
  const int first_row = tile.sequence.q_begin + own.first_row;
  if (rows <= 0) return;

  // TMA stops at the end of a padded sequence, but would overwrite the start of a ragged one.
  if (rows >= kWarpRows || !params.ragged_q) [[likely]] {
    cute::tma_store_fence();
    __syncwarp();
    if (Lane() == 0) {
      buffer.Store(map, {first_row, own.head, params.o.outer_stride != 0 ? tile.batch : 0});
    }
    return;
  }
  __syncwarp();
  const int unit = Lane() % 8;
  auto* to = static_cast<uint16_t*>(params.o.data) + unit * 8 +
             params.o.Offset(tile.batch, first_row + Lane() / 8, own.head);
#pragma unroll
  for (int row = 0; row < kWarpRows; row += 4, to += 4 * params.o.row_stride) {
    if (row + Lane() / 8 >= rows || unit * 8 >= params.v_head_dim) continue;
    StoreUnit(to, buffer.At(row + Lane() / 8, unit));
  }
}

}  // namespace kernelwire::cuda::hopper
