#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/attention.h"

namespace kernelwire::cuda::hopper {

// Where a persistent kernel runs.
struct Launch {
  cudaStream_t stream = nullptr;
  uint32_t* counter = nullptr;  // A word of device memory that is 0, and is left 0.
  int multiprocessors = 0;
  int64_t l2_bytes = 0;
};

inline constexpr int kComputeCapability = 90;
inline constexpr int kMaxHeadDim = 256;
inline constexpr int64_t kRowAlignmentBytes = 16;
// A TMA box covers whole groups of 8 swizzled rows, and stays inside one page.
inline constexpr int kPageSizeMultiple = 8;

// Takes q, k, v and o of one type, float16 or bfloat16, with aligned rows, and every variant but
// `softmax`. It needs at least one query row.
cudaError_t LaunchPrefill(const AttentionParams& params, const Launch& launch);

// LaunchPrefill for one type, compiled in a file of its own.
template <DataType kType>
cudaError_t LaunchPrefillOf(const AttentionParams& params, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
