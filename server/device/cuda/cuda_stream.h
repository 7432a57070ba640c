#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/device/device.h"
#include "server/device/launch_context.h"

namespace kernelwire {

// `blas` must outlive the stream.
absl::StatusOr<std::unique_ptr<Stream>> OpenCudaStream(int ordinal, const cuda::BlasLt& blas);

}  // namespace kernelwire
