#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/matmul.h"

namespace kernelwire::cuda {

// Any matmul, slowly: each thread works out eight accumulators by itself.
cudaError_t LaunchPlainMatmul(const MatmulArgs& args, cudaStream_t stream);

// A matmul of few rows that reads a quantized b, of at most 8 bits an element, without dequantizing
// it first. Accumulators are float32 and a has no scale. b is 8-byte aligned, and one of its last
// two strides is 1. Its other strides, K, N and the quantization group size are multiples of 8.
cudaError_t LaunchQuantizedMatmul(const MatmulArgs& args, cudaStream_t stream);

// Puts an input into a form that cuBLASLt reads: dequantized, broadcast to the target's batch and
// padded with zeros to its size.
struct StageArgs {
  ScaledTensor source;
  TensorRef target;
};
cudaError_t LaunchStage(const StageArgs& args, cudaStream_t stream);
// The same, far faster, for one matrix that is laid out as LaunchQuantizedMatmul wants b. The
// target has its sizes and order, and is not float64.
cudaError_t LaunchDequantize(const StageArgs& args, cudaStream_t stream);

// Applies to cuBLASLt's raw accumulators the scales that are constant along K, and then the
// epilogue.
struct FinishArgs {
  TensorRef accumulators;
  TensorRef a_scale;
  TensorRef b_scale;
  MatmulOutput output;
  DataType accumulator_type = DataType::kFloat32;  // Float32 or float64.
};
cudaError_t LaunchFinish(const FinishArgs& args, cudaStream_t stream);

}  // namespace kernelwire::cuda
