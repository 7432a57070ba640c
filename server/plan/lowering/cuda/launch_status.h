#pragma once

#include <cuda_runtime_api.h>

#include "absl/status/status.h"

namespace kernelwire::cuda {

// What a launcher returned, as what a step returns.
inline absl::Status LaunchStatus(cudaError_t error) {
  return error == cudaSuccess ? absl::OkStatus() : absl::InternalError(cudaGetErrorString(error));
}

}  // namespace kernelwire::cuda
