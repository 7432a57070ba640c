#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/attention/hopper/attention.h"

namespace kernelwire::cuda::hopper {

inline constexpr int kDecodeMailboxBytes = 1536 << 10;

struct DecodeScratch {
  void* data;       // DecodeScratchBytes bytes.
  void* mailboxes;  // kDecodeMailboxBytes bytes, which are 0 and are left 0.
};

// Attention for sequences with far fewer queries than keys.
//
// Takes q and o of one 16-bit type, and k and v of that type or of one OCP FP8 type, whose rows
// need only multiples of 8 bytes. It runs `check` itself, and does not read params.sequences. Its
// tiles hold `queries` queries, and a sequence with more may have its keys read once for each tile.
// `options_are_constant` promises that no earlier kernel of the call writes the lengths, offsets,
// page table, sinks or v_scale.
//
// If params.least_queries is set, the sequences with so many queries are the prefill kernel's. That
// must have been launched just before, and this kernel does not wait for it to end.
cudaError_t LaunchDecode(const AttentionParams& params, const SequenceCheck& check, int queries,
                         bool options_are_constant, DecodeScratch scratch, const Launch& launch);

// The query rows of a KV head up to which the faster of the two decode kernels runs.
inline int FewRows(const AttentionParams& params) {
  return std::max(params.head_dim, params.v_head_dim) <= 128 ? 16 : 8;
}

// For at most `rows` query rows of a KV head in one sequence.
int64_t DecodeScratchBytes(int64_t rows, int head_dim, int multiprocessors);

}  // namespace kernelwire::cuda::hopper
