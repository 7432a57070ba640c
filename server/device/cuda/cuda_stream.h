#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/device/device.h"
#include "server/device/launch_context.h"

namespace kernelwire {

// A CUDA stream, whose recordings are CUDA graphs. `blas` must outlive it.
absl::StatusOr<std::unique_ptr<Stream>> OpenCudaStream(int ordinal, const cuda::BlasLt& blas);

}  // namespace kernelwire
