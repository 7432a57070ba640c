#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "kernels/common/rowwise/row_op.h"
#include "kernels/cuda/launch_site.h"

namespace kernelwire::cuda {

cudaError_t LaunchRows(const RowOp& op, LaunchSite site);

// The kernels that LaunchRows prefers. They launch nothing, and give nullopt, unless the op is on
// float32, float16 and bfloat16.
std::optional<cudaError_t> LaunchFloatRows(const NormRows& op, LaunchSite site);
std::optional<cudaError_t> LaunchFloatRows(const SoftmaxRows& op, LaunchSite site);
std::optional<cudaError_t> LaunchFloatRows(const ReduceRows& op, LaunchSite site);
std::optional<cudaError_t> LaunchFloatRows(const ArgmaxRows& op, LaunchSite site);

}  // namespace kernelwire::cuda
