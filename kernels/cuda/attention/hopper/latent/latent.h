#pragma once

// Multi-head latent attention (MLA) on sm_90: all query heads share one KV head, whose values are
// the first columns of its keys. docs/attention-kernels.md explains the kernels.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

inline constexpr int kLatentHeadDim = 576;
inline constexpr int kLatentValueHeadDim = 512;
inline constexpr int kLatentTileRows = 64;
inline constexpr int kLatentBlockKeys = 48;

// Enough for any call with at most `tiles` tiles of query rows, counting one more for each
// sequence.
int64_t LatentScratchBytes(int64_t tiles, int multiprocessors);

// Takes q and o of one 16-bit type, and k of that type or of an OCP FP8 type, with head dims up to
// those above and rows that start on multiples of 16 bytes. It reads the values from k, and takes
// no dropout. It runs `check` itself, and does not read params.sequences.
cudaError_t LaunchLatent(const AttentionParams& params, const SequenceCheck& check,
                         std::byte* scratch, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
