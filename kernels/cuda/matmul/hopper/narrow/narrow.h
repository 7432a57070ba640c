#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "base/portable.h"
#include "kernels/cuda/hopper/launch.h"
#include "kernels/cuda/matmul/hopper/linear.h"

namespace kernelwire::cuda::hopper {

// A block takes so many rows, and pairs of columns. A gate and its `up` are one pair.
inline constexpr int kNarrowTileRows = 8;
inline constexpr int kNarrowTilePairs = 8;
inline constexpr int kMaxNarrowNormK = 6144;

constexpr int64_t NarrowTiles(int64_t rows, int64_t columns, bool gated) {
  return CeilDiv(rows, kNarrowTileRows) * CeilDiv(columns, (gated ? 1 : 2) * kNarrowTilePairs);
}

// For few results: at most 65,535 tiles. It takes weights of a's type, and as a norm only an RMS
// norm with a scale.
cudaError_t LaunchNarrowLinear(const Linear& linear, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
