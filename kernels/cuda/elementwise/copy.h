#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "kernels/common/elementwise/element_space.h"
#include "kernels/cuda/launch_site.h"

namespace kernelwire::cuda {

// Copies the bits of the one input, whose type is the output's and fills whole bytes.
cudaError_t LaunchCopy(ElementSpace space, LaunchSite site);

// The same for independent copies of one type. Aligned matrices share a launch.
cudaError_t LaunchCopies(std::span<const ElementSpace> spaces, LaunchSite site);

}  // namespace kernelwire::cuda
