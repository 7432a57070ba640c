#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/rowwise/row_op.h"

namespace kernelwire::cuda {

cudaError_t LaunchRows(const RowOp& op, cudaStream_t stream);

// The kernels that LaunchRows chooses from.
cudaError_t LaunchSample(const SampleRows& op, cudaStream_t stream);

}  // namespace kernelwire::cuda
