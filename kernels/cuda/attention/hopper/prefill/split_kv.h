#pragma once

// Split-KV for a prefill with too few tiles for the GPU. The kernel writes each split's normalized
// rows as if they belonged to further heads, and a second launch merges them in split order.

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/attention/params.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

// A shorter cache does not repay the merge.
inline constexpr int64_t kLeastKeysToSplit = 1024;
inline constexpr int64_t kLeastSplitKeys = 256;

// Room for partial rows, each of PartialRowBytes.
struct SplitScratch {
  void* data = nullptr;
  int64_t rows = 0;
};

constexpr int64_t PartialRowBytes(int64_t v_head_dim) { return 2 * v_head_dim + sizeof(float2); }

// The partial rows that are of use to a call with up to `rows` rows of o, counting each head's.
int64_t UsefulPartialRows(int64_t rows, int64_t keys, int multiprocessors);

// Split s of head h is head s * q_heads + h of these tensors.
struct PartialRows {
  // For as many of the `wanted` splits as there is room for.
  static PartialRows In(const SplitScratch& scratch, const AttentionParams& params, int wanted);

  int32_t splits = 1;
  AttentionTensor o;
  AttentionTensor states;  // Of SoftmaxState.
};

cudaError_t LaunchSplitMerge(const AttentionParams& params, const PartialRows& partials,
                             const Launch& launch);

}  // namespace kernelwire::cuda::hopper
