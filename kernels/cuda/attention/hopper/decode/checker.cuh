#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/arguments.cuh"
#include "kernels/cuda/attention/hopper/decode/split_kv.cuh"

namespace kernelwire::cuda::hopper {

// Writes every `step`th of the rows past a sequence's queries, from `first` on. Called by a warp.
CUTE_DEVICE void ClearUnusedRows(const AttentionParams& params, int batch, const Sequence& sequence,
                                 int first, int step) {
#pragma unroll 1
  for (int row = sequence.q_len + first; row < sequence.q_rows; row += step) {
#pragma unroll 1
    for (int head = Lane() / 8; head < params.q_heads; head += kWarpSize / 8) {
      const int token = sequence.q_begin + row;
      auto* to = static_cast<uint16_t*>(params.o.data) + params.o.Offset(batch, token, head);
#pragma unroll 1
      for (int column = Lane() % 8 * 8; column < params.v_head_dim; column += 64) {
        *reinterpret_cast<uint4*>(to + column) = {};
      }
      if (params.lse.present()) {
        static_cast<float*>(params.lse.data)[params.lse.Offset(batch, token, head)] = -INFINITY;
      }
    }
  }
}

// The spare warp of each thread block. The others clamp bad lengths and offsets, and read bad pages
// as zeros, so those only have to be reported. It also writes the rows that have no query, and the
// sequences for a prefill kernel that follows.
CUTE_DEVICE void CheckSequences(const DecodeArguments& arguments) {
  const AttentionParams& params = arguments.params;
  const SequenceCheck& check = arguments.check;
  const int blocks = gridDim.x * gridDim.y * gridDim.z;
  // Blocks share a sequence if there are enough, unless one has to know if all its pages are good.
  const bool stores = params.least_queries != 0;
  const int sharers = stores ? 1 : max(blocks / params.batch, 1);
  const int rank = BlockInGrid() % sharers;
  if (BlockInGrid() / sharers >= params.batch) return;

  const bool offsets_are_good = __all_sync(~0U, check.CheckOffsets(Lane(), kWarpSize));
#pragma unroll 1
  for (int batch = BlockInGrid() / sharers; batch < params.batch; batch += blocks) {
    const Sequence sequence =
        check.batch > 0 ? check.Describe(batch, offsets_are_good) : params.uniform;
    const bool pages_are_good = __all_sync(
        ~0U,
        check.CheckPages(batch, sequence.kv_len, rank * kWarpSize + Lane(), sharers * kWarpSize));
    if (stores && Lane() == 0) check.Store(batch, sequence, pages_are_good);
    if (Decodes(params, sequence)) ClearUnusedRows(params, batch, sequence, rank, sharers);
  }
}

}  // namespace kernelwire::cuda::hopper
