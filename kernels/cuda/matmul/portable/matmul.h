#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <optional>

#include "kernels/common/matmul.h"
#include "kernels/cuda/launch_site.h"

namespace kernelwire::cuda {

// Any matmul, slowly: each thread works out eight accumulators by itself.
cudaError_t LaunchPlainMatmul(const MatmulArgs& args, cudaStream_t stream);

// Puts an input into a form that cuBLASLt reads: dequantized, broadcast to the target's batch and
// padded with zeros to its size.
struct StageArgs {
  ScaledTensor source;
  TensorRef target;
};
cudaError_t LaunchStage(const StageArgs& args, LaunchSite site);
// LaunchStage's fast path. It launches nothing unless codes of at most 8 bits become 16- or 32-bit
// floats in the same order, in lines and blocks of multiples of 8.
std::optional<cudaError_t> TryDequantize(const StageArgs& args, LaunchSite site);

// Applies to raw accumulators the scales that are constant along K, and then the epilogue.
struct FinishArgs {
  TensorRef accumulators;
  TensorRef a_scale;
  TensorRef b_scale;
  MatmulOutput output;
  DataType accumulator_type = DataType::kFloat32;  // Float32 or float64.
  // Of split-K: further float32 accumulators that are added, in order, each `split_stride` elements
  // after the last.
  int splits = 1;
  int64_t split_stride = 0;
};
cudaError_t LaunchFinish(const FinishArgs& args, LaunchSite site);
// LaunchFinish's fast path. It launches nothing unless 32-bit accumulators lie in evenly spaced
// rows of whole fragments, and there is no c_scale.
std::optional<cudaError_t> TryFinishRows(const FinishArgs& unfolded, LaunchSite site);

}  // namespace kernelwire::cuda
