#pragma once

// What may run on a cache before the prefill kernel: the keys and values that it will read are
// gathered into ragged rows of the queries' type. That widens FP8 once instead of once for each
// tile, and serves pages and rows that TMA cannot read.

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/attention/params.h"
#include "kernels/cuda/attention/hopper/prefill/unchecked_sequences.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

// A sequence takes fewer than this many rows beyond its keys.
inline constexpr int kGatherPaddingRows = 32;

// Whether to widen an FP8 cache once instead of in every tile, for a KV head with so many query
// rows and keys. The general variant has less time to spare for widening, and the tilings for short
// sequences have no widener.
constexpr bool PaysToWidenOnce(int64_t rows, int64_t keys, bool general) {
  return (general ? rows > 256 : rows >= 1024) || keys <= 64;
}

struct CacheScratch {
  // Whether a call's keys fit, whatever their lengths are.
  bool HoldsAll(const AttentionParams& params) const { return MostRows(params) <= rows; }
  // Only a ragged batch can leave sequences to another launch. The pass counts rows in 32 bits.
  bool Serves(const AttentionParams& params) const {
    return is_required || HoldsAll(params) || (params.ragged_q && MostRows(params) < 1 << 30);
  }
  static int64_t MostRows(const AttentionParams& params) {
    const bool shares_rows = params.page_table == nullptr && params.k.outer_stride == 0;
    return int64_t{shares_rows ? 1 : params.batch} * params.max_kv_len +
           int64_t{params.batch} * kGatherPaddingRows;
  }

  // For `rows` keys and then as many values, of all KV heads. Null skips the pass.
  void* data = nullptr;
  int32_t rows = 0;
  // Two batches: the sequences that were gathered, and those that did not fit. In each, the others
  // have a negative q_len, so the prefill kernel skips them.
  Sequence* sequences = nullptr;
  // Whether the kernel cannot read the cache where it is. All sequences then have to fit.
  bool is_required = false;
};

// Points params to the gathered cache. `launch` becomes that of the kernel that follows. With
// `after_mask_pass` it runs beside the kernel before it, which has waited for the inputs of both.
cudaError_t RunCachePass(const CacheScratch& scratch, const UncheckedSequences& unchecked,
                         bool after_mask_pass, AttentionParams& params, Launch& launch);

}  // namespace kernelwire::cuda::hopper
