#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/hopper/launch.h"
#include "kernels/cuda/matmul/hopper/linear.h"

namespace kernelwire::cuda::hopper {

// TMA's coordinates are 32-bit, count bytes along a row, and run a little past an edge.
inline constexpr int64_t kMaxTiledExtent = int64_t{1} << 29;

// The tiled kernel is for more than kMaxSkinnyRows rows. Of a Linear it takes:
//
// - rows, columns and K from 1 to kMaxTiledExtent, of which columns is a multiple of 8,
//   since TMA writes whole units of 16 bytes;
// - a, c, `weights`, an optional `up` and an optional residual, all float16 or all bfloat16. Their
//   addresses, and their strides in bytes, are multiples of kRowAlignmentBytes, and the strides are
//   above 0. The residual may be c itself;
// - optional biases of that same type, with any alignment;
// - any activation.
//
// It takes no norm, quantized weights, rotation or appends.
cudaError_t LaunchTiledLinear(const Linear& linear, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
