#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/attention/merge.h"
#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"

namespace kernelwire::cuda {

cudaError_t LaunchSequenceCheck(const SequenceCheck& check, cudaStream_t stream);

// The two tensor-core kernels run on sm_80 and later. They take a float16 or bfloat16 q, a k and v
// of its type or of an OCP FP8 type, and an o of its type or float32. Both head dims are multiples
// of 8, and rows have stride 1 and start on multiples of 8 elements or 16 bytes.
inline constexpr int64_t kTensorCoreRowAlignmentBytes = 16;
inline constexpr int kTensorCoreComputeCapability = 80;

inline constexpr int kMaxFlashHeadDim = 256;
cudaError_t LaunchFlashAttention(const AttentionParams& params, int multiprocessors,
                                 cudaStream_t stream);

// `shared_memory_bytes` is the most that a block can have on this device.
inline constexpr int kMaxWideHeadDim = 1024;
cudaError_t LaunchWideAttention(const AttentionParams& params, int64_t shared_memory_bytes,
                                cudaStream_t stream);

// Computes in Real, float or double, without tensor cores. Takes operands of any float type,
// strides and head_dim. The elements of params.softmax that no key reaches are left as they are.
template <typename Real>
cudaError_t LaunchScalarAttention(const AttentionParams& params, cudaStream_t stream);

cudaError_t LaunchMergeAttention(const MergeParams& params, cudaStream_t stream);

}  // namespace kernelwire::cuda
