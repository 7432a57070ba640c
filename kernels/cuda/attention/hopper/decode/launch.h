#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/attention/hopper/attention.h"

namespace kernelwire::cuda::hopper {

// For few queries: the rows of all the query heads that share a KV head fill a few tiles.
//
// Takes q and o of one 16-bit type, and k and v of that type or, up to kMaxFp8CacheHeadDim, of one
// OCP FP8 type, none of them ragged, without dropout. It runs `check` itself, so that a step is
// one launch, and does not read params.sequences. `scratch` holds DecodeScratchFloats floats.
inline constexpr int kMaxFp8CacheHeadDim = 128;
int64_t DecodeScratchFloats(int64_t rows, int head_dim, int multiprocessors);
cudaError_t LaunchDecode(const AttentionParams& params, const SequenceCheck& check, float* scratch,
                         const Launch& launch);

}  // namespace kernelwire::cuda::hopper
