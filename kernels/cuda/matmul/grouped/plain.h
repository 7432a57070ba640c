#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/grouped_matmul.h"

namespace kernelwire::cuda {

// Any grouped matmul, slowly: each thread works out eight accumulators of one pair by itself.
cudaError_t LaunchPlainGroupedMatmul(const GroupedMatmulArgs& args, cudaStream_t stream);

}  // namespace kernelwire::cuda
