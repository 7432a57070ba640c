#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/attention/merge.h"
#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"

namespace kernelwire::cuda {

cudaError_t LaunchSequenceCheck(const SequenceCheck& check, cudaStream_t stream);

// Where a portable kernel runs.
struct PortableLaunch {
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  int64_t shared_memory_bytes = 0;  // The most that a block can have.
  // For partial results. The keys are split only as far as it has room.
  float* scratch = nullptr;
  int64_t scratch_floats = 0;
};

// The scratch that is of use to a call with up to `rows` rows of o, counting each head's.
int64_t SplitScratchFloats(int64_t rows, int64_t keys, int64_t v_head_dim, int multiprocessors);

// The tensor-core kernels run on sm_80 and later. Rows have stride 1, and their starts and lengths
// are multiples of as many elements as q has in 16 bytes.
inline constexpr int64_t kTensorCoreRowAlignmentBytes = 16;
inline constexpr int kTensorCoreComputeCapability = 80;
inline constexpr int kMaxFlashHeadDim = 256;
inline constexpr int kMaxWideHeadDim = 1024;

// These two take a float16 or bfloat16 q, a k and v of its type or of an OCP FP8 type, and an o of
// its type or float32.
cudaError_t LaunchFlashAttention(const AttentionParams& params, const PortableLaunch& launch);
cudaError_t LaunchWideAttention(const AttentionParams& params, const PortableLaunch& launch);
// Takes all in float32, up to kMaxFlashHeadDim.
cudaError_t LaunchFloat32Attention(const AttentionParams& params, const PortableLaunch& launch);

// Computes in Real, float or double, without tensor cores. Takes operands of any float type,
// strides and head_dim. The elements of params.softmax that no key reaches are left as they are.
template <typename Real>
cudaError_t LaunchScalarAttention(const AttentionParams& params, cudaStream_t stream);

cudaError_t LaunchMergeAttention(const MergeParams& params, cudaStream_t stream);

}  // namespace kernelwire::cuda
