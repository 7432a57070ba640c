#pragma once

// The attention kernels for sm_90. All take rows of q, k, v and o that have stride 1 and start on
// multiples of 16 bytes, need at least one query row, and do not write params.softmax.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

inline constexpr int kMaxHeadDim = 256;
// A TMA box covers whole groups of 8 swizzled rows, and stays inside one page. Only the decode
// kernel takes other page sizes.
inline constexpr int kPageSizeMultiple = 8;

// Takes q, k, v and o of type kType, float16 or bfloat16, and every variant.
template <DataType kType>
cudaError_t LaunchPrefill(const AttentionParams& params, const Launch& launch);

// Takes q, k and v in E4M3 and a 16-bit o, without softcap, ALiBi, a mask or dropout. `transposed`
// is scratch of [batch, kv_heads, v_head_dim, TransposedKeys(max_kv_len)] bytes.
constexpr int64_t TransposedKeys(int64_t keys) { return RoundUp(std::max<int64_t>(keys, 1), 128); }
cudaError_t LaunchFp8Prefill(const AttentionParams& params, void* transposed, const Launch& launch);

// For few queries: the rows of all the query heads that share a KV head fill a few tiles.
//
// Takes q and o of one 16-bit type, and k and v of that type or, up to kMaxFp8CacheHeadDim, of one
// OCP FP8 type, none of them ragged, without dropout. It runs `check` itself, so that a step is
// one launch, and does not read params.sequences. `scratch` holds DecodeScratchFloats floats.
inline constexpr int kDecodeTileRows = 64;
inline constexpr int kMaxFp8CacheHeadDim = 128;
int64_t DecodeScratchFloats(int64_t rows, int head_dim, int multiprocessors);
cudaError_t LaunchDecode(const AttentionParams& params, const SequenceCheck& check, float* scratch,
                         const Launch& launch);

}  // namespace kernelwire::cuda::hopper
