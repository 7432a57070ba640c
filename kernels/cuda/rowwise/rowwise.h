#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "kernels/common/rowwise/row_op.h"

namespace kernelwire::cuda {

cudaError_t LaunchRows(const RowOp& op, cudaStream_t stream);

// The kernels that LaunchRows chooses from.
cudaError_t LaunchSample(const SampleRows& op, cudaStream_t stream);
// These launch nothing, and give nullopt, unless the op is on float32, float16 and bfloat16.
std::optional<cudaError_t> LaunchFloatRows(NormRows op, cudaStream_t stream);
std::optional<cudaError_t> LaunchFloatRows(SoftmaxRows op, cudaStream_t stream);
std::optional<cudaError_t> LaunchFloatRows(ReduceRows op, cudaStream_t stream);
std::optional<cudaError_t> LaunchFloatRows(ArgmaxRows op, cudaStream_t stream);

}  // namespace kernelwire::cuda
