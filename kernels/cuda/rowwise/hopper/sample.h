#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/rowwise/sampling.h"

namespace kernelwire::cuda::hopper {

// A row of logits takes several passes, so this gives each of a few long rows a cluster of blocks.
// It draws the same tokens as LaunchRows.
cudaError_t LaunchClusterSample(const SampleRows& op, cudaStream_t stream);

}  // namespace kernelwire::cuda::hopper
