#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/elementwise/quantization.h"

namespace kernelwire::cuda {

// Gives the bits that ForEach(work) gives, at the speed of memory for the usual types and layouts.
cudaError_t LaunchQuantization(const Quantization<float>& work, cudaStream_t stream);

}  // namespace kernelwire::cuda
