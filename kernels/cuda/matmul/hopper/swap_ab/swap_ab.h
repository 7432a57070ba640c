#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/hopper/launch.h"
#include "kernels/cuda/matmul/hopper/linear.h"

namespace kernelwire::cuda::hopper {

// Beyond this, cuBLASLt and the tiled kernel are faster on 16-bit weights.
inline constexpr int kMaxUnquantizedSwapAbRows = 64;

// The swap-AB kernel takes what the tiled one does, with any number of rows, and also:
//
// - E4M3 and INT8 weights, with scales that do not vary along K;
// - INT4 and FP4 weights, whose scales may vary along K if they fit a's type (ScalesFit).
//
// The biases are aligned like the rows of c, and each table of scales is under 2 GiB.
cudaError_t LaunchSwapAbLinear(const Linear& linear, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
