#pragma once

#include <cstdint>

#include "kernels/common/attention/params.h"
#include "kernels/common/attention/rules.h"
#include "kernels/cuda/attention/hopper/attention.h"

namespace kernelwire::cuda::hopper {

// Which of 16 keys a column of FP8 probabilities belongs to, after RegisterTile::Round.
__device__ constexpr int Fp8KeyAt(int column) {
  return column / 4 * 2 + column % 4 / 2 * 8 + column % 2;
}

inline constexpr int kTransposeThreads = 256;

// Transposes FP8 values into `to`, with keys permuted to the probabilities' order and zeros past
// each sequence. A thread transposes 16 keys x 4 columns, and a quad writes 64 bytes of a row.
static __global__ void __launch_bounds__(kTransposeThreads)
    TransposeValues(const __grid_constant__ AttentionParams params, const AttentionTensor to) {
  const int column_groups = params.v_head_dim / 4;
  const int64_t key_groups = to.row_stride / 64;
  const int64_t items = int64_t{params.batch} * params.kv_heads * key_groups * column_groups * 4;
  for (int64_t item = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < items;
       item += int64_t{gridDim.x} * blockDim.x) {
    const int64_t group = item / 4 / column_groups;
    const auto column = static_cast<int>(item / 4 - group * column_groups) * 4;
    const auto first_key = static_cast<int>(group % key_groups * 4 + item % 4) * 16;
    const auto head = static_cast<int>(group / key_groups % params.kv_heads);
    const auto batch = static_cast<int>(group / key_groups / params.kv_heads);
    const Sequence sequence = params.sequence(batch);

    const auto* from = static_cast<const uint8_t*>(params.v.data) + column;
    uint32_t words[16] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int key = first_key + Fp8KeyAt(i);
      if (key >= sequence.kv_len) continue;
      words[i] = *reinterpret_cast<const uint32_t*>(
          from + KeyOffset(params, params.v, sequence, batch, head, key));
    }
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      const auto gather = [&](int i) {
        const uint32_t selector = 0x40 + 0x11 * byte;
        return __byte_perm(__byte_perm(words[i], words[i + 1], selector),
                           __byte_perm(words[i + 2], words[i + 3], selector), 0x5410);
      };
      auto* row = static_cast<uint8_t*>(to.data) + to.Offset(batch, column + byte, head);
      *reinterpret_cast<uint4*>(row + first_key) = {gather(0), gather(4), gather(8), gather(12)};
    }
  }
}

}  // namespace kernelwire::cuda::hopper
