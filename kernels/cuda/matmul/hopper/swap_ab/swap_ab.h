#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/hopper/launch.h"
#include "kernels/cuda/matmul/hopper/linear.h"

namespace kernelwire::cuda::hopper {

// Beyond this, cuBLASLt and the tiled kernel are faster on 16-bit weights.
inline constexpr int kMaxUnquantizedSwapAbRows = 128;

// A block of scales for 8-bit weights is whole steps. Tall tiles apply it to each weight, so with
// more rows, it is faster to widen the weights once.
inline constexpr int kLeastSwapAbByteBlock = 128;
inline constexpr int kMaxSwapAbByteBlockRows = 1024;

// With more rows, RoPE and the appends are faster in a kernel of their own.
inline constexpr int kMaxSwapAbHeadRows = 128;
// A thread takes so many columns through RoPE at once. Heads and pairs are multiples of these.
inline constexpr int kSwapAbHeadMultiple = 8;
inline constexpr int kSwapAbPairsMultiple = 4;

// Whether tiles can have whole heads, as a RoPE that is not interleaved needs.
constexpr bool SwapAbTilesHold(int head_dim) { return 256 % head_dim == 0 || 192 % head_dim == 0; }

// The swap-AB kernel takes what the tiled one does, with any number of rows, and also:
//
// - E4M3 and INT8 weights, whose scales may vary in blocks of at least kLeastSwapAbByteBlock;
// - INT4 and FP4 weights, whose scales may vary along K if they fit a's type (ScalesFit);
// - up to kMaxSwapAbHeadRows, a rotation and appends, whose y and caches are typed and aligned like
// c.
//
// A column's stride, and each table of scales, is under 2 GiB.
cudaError_t LaunchSwapAbLinear(const Linear& linear, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
