#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/hopper/launch.h"
#include "kernels/cuda/matmul/hopper/linear.h"

namespace kernelwire::cuda::hopper {

inline constexpr int kNarrowTileRows = 8;
inline constexpr int kNarrowTileColumns = 16;
inline constexpr int kMaxNarrowSide = 512;  // Of c.

// For few results of a long K, such as a router's logits. It takes weights of a's type, a bias, and
// an RMS norm with a scale.
cudaError_t LaunchNarrowLinear(const Linear& linear, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
