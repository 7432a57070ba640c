#pragma once

#include <cuda_runtime_api.h>

namespace kernelwire::cuda {

// Where a portable kernel is launched. A bare stream converts to one.
struct LaunchSite {
  // NOLINTNEXTLINE(google-explicit-constructor)
  LaunchSite(cudaStream_t stream, bool dependent = false) : stream(stream), dependent(dependent) {}

  cudaStream_t stream;
  bool dependent;  // Whether Hopper may use programmatic dependent launch.
};

}  // namespace kernelwire::cuda
