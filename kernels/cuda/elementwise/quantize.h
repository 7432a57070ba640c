#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/elementwise/quantization.h"
#include "kernels/cuda/launch_site.h"

namespace kernelwire::cuda {

// Gives the bits that ForEach(work) gives, at the speed of memory for the usual types and layouts.
cudaError_t LaunchQuantization(const Quantization<float>& work, LaunchSite site);

}  // namespace kernelwire::cuda
