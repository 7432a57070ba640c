#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

// The first and the last kernel of a call, which carry its small inputs and outputs between pinned
// host memory and the device. A copy engine would take several microseconds more each way, and the
// host could learn of its end only by asking the driver.

namespace kernelwire::cuda {

// Addresses and sizes are multiples of this.
inline constexpr int64_t kZeroCopyWordBytes = 16;

// In pinned memory. Times are on the device's clock.
struct Completion {
  uint64_t fetched_ns = 0;     // When Fetch ended.
  uint64_t delivering_ns = 0;  // When Deliver began.
  uint32_t is_delivered = 0;   // Set once the host can see all else that Deliver wrote.
};

cudaError_t Fetch(std::byte* to, const std::byte* pinned, int bytes, Completion* completion,
                  cudaStream_t stream);
cudaError_t Deliver(std::byte* pinned, const std::byte* from, int bytes, Completion* completion,
                    cudaStream_t stream);

}  // namespace kernelwire::cuda
