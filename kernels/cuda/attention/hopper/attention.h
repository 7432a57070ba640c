#pragma once

// The attention kernels for sm_90. All take rows of q, k, v and o that have stride 1 and start on
// multiples of 16 bytes, need at least one query row, and do not write params.softmax.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "kernels/common/attention/params.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

inline constexpr int kMaxHeadDim = 256;
// A TMA box covers whole groups of 8 swizzled rows, and stays inside one page. Only the decode
// kernel takes other page sizes.
inline constexpr int kPageSizeMultiple = 8;

// The decode kernel (decode/launch.h) has the rows of a KV head in tiles of this many.
inline constexpr int kDecodeTileRows = 64;

}  // namespace kernelwire::cuda::hopper
