#pragma once

// How the portable kernels divide their work: a block takes some query rows of one head.

#include <algorithm>
#include <cstdint>

#include "kernels/common/attention/rules.h"

namespace kernelwire::cuda {

// Numbers the tiles of one head. Ragged sequence b starts at slot q_begin / tile_rows + b, which
// leaves room for all its tiles without a prefix sum, at the cost of some empty slots.
KW_HOST_DEVICE int64_t SlotsPerHead(const AttentionParams& params, int tile_rows) {
  return params.ragged_q ? int64_t{params.q_rows / tile_rows} + params.batch
                         : int64_t{CeilDiv(params.q_rows, tile_rows)} * params.batch;
}

template <int kRows>
struct QueryTile {
  // Blocks start in the order of their index. Late rows come first, since under a causal mask they
  // take longest, and only a few heads run at once, so that their keys stay in L2.
  __device__ __forceinline__ QueryTile(const AttentionParams& params, int64_t index) {
    constexpr int kHeadsAtOnce = 8;
    const int64_t slots = SlotsPerHead(params, kRows);
    const auto first_head = static_cast<int32_t>(index / (slots * kHeadsAtOnce)) * kHeadsAtOnce;
    const int32_t heads = min(kHeadsAtOnce, params.q_heads - first_head);
    index -= first_head * slots;
    const int64_t slot = slots - 1 - index / heads;
    head = first_head + static_cast<int32_t>(index % heads);
    kv_head = head / (params.q_heads / params.kv_heads);

    const auto first_slot = [&](int32_t of) {
      return params.ragged_q ? int64_t{params.sequence(of).q_begin / kRows} + of
                             : int64_t{CeilDiv(params.q_rows, kRows)} * of;
    };
    if (params.ragged_q) {
      for (int32_t end = params.batch; end - batch > 1;) {
        const int32_t middle = batch + (end - batch) / 2;
        (first_slot(middle) <= slot ? batch : end) = middle;
      }
    } else {
      batch = static_cast<int32_t>(slot / CeilDiv(params.q_rows, kRows));
    }
    sequence = params.sequence(batch);
    first_row = static_cast<int32_t>(slot - first_slot(batch)) * kRows;
    if (first_row < sequence.q_len) {
      keys = VisibleKeys(params, sequence, first_row, min(first_row + kRows, sequence.q_len) - 1);
    }
  }

  // Whether there is nothing to write.
  __device__ __forceinline__ bool empty() const { return first_row >= sequence.q_rows; }

  // Where `row` of the sequence starts in q, o or lse.
  __device__ __forceinline__ int64_t RowOffset(const AttentionTensor& tensor, int32_t row) const {
    return tensor.Offset(batch, sequence.q_begin + row, head);
  }

  int32_t batch = 0;
  int32_t head = 0;
  int32_t kv_head = 0;
  int32_t first_row = 0;
  Sequence sequence;
  KeyRange keys;  // Those that any of its rows may see.
};

// A kernel whose block takes QueryTile(params, first_tile + blockIdx.x).
using TileKernel = void (*)(AttentionParams params, int64_t first_tile);

inline cudaError_t LaunchTiles(TileKernel kernel, int tile_rows, int threads, int shared_bytes,
                               const AttentionParams& params, cudaStream_t stream) {
  constexpr int64_t kBlocksPerLaunch = int64_t{1} << 30;
  const int64_t tiles = SlotsPerHead(params, tile_rows) * params.q_heads;
  cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  for (int64_t first = 0; first < tiles && error == cudaSuccess; first += kBlocksPerLaunch) {
    const auto blocks = static_cast<unsigned>(std::min(tiles - first, kBlocksPerLaunch));
    kernel<<<blocks, threads, shared_bytes, stream>>>(params, first);
    error = cudaGetLastError();
  }
  return error;
}

}  // namespace kernelwire::cuda
