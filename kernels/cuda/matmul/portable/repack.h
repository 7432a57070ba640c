#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/transposition.h"

namespace kernelwire::cuda {

cudaError_t LaunchBoxCopy(const BoxCopy& copy, cudaStream_t stream);

}  // namespace kernelwire::cuda
