#pragma once

#include <cstdint>
#include <string>

#include "kernels/cuda/matmul/cublaslt/errata.h"

namespace kernelwire {

enum class DeviceKind : uint8_t { kCpu, kCuda };

// All that planning knows about a device. Tests make one up to plan for a GPU that is not there.
struct DeviceInfo {
  DeviceKind kind = DeviceKind::kCpu;
  std::string name;
  int compute_capability = 0;  // 90 for sm_90.
  int processors = 1;          // SMs, or CPU threads.
  int64_t memory_bytes = 0;
  int64_t l2_bytes = 0;
  int64_t shared_memory_bytes = 0;  // The most that one block can opt in to.
  cuda::BlasErrata blas_errata;
};

}  // namespace kernelwire
