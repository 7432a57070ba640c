#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/hopper/launch.h"
#include "kernels/cuda/matmul/hopper/linear.h"

namespace kernelwire::cuda::hopper {

// The row must fit in shared memory.
inline constexpr int kMaxGemvK = 32768;

// Takes what the skinny kernel does, and INT8 weights too, but only one row.
cudaError_t LaunchGemv(const Linear& linear, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
