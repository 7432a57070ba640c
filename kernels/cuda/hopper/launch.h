#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace kernelwire::cuda::hopper {

inline constexpr int kComputeCapability = 90;
// TMA takes only rows that start on a multiple of this.
inline constexpr int64_t kRowAlignmentBytes = 16;

// Where and when a kernel runs.
struct Launch {
  cudaStream_t stream = nullptr;
  uint32_t* counters = nullptr;  // Two words per multiprocessor, which are 0 and are left 0.
  int multiprocessors = 0;
  int64_t l2_bytes = 0;
  bool dependent = false;  // Whether to use programmatic dependent launch.
};

}  // namespace kernelwire::cuda::hopper
