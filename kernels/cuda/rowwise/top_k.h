#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/rowwise/top_k.h"

namespace kernelwire::cuda {

// The elements of scratch that each row needs. It never falls as the length grows.
int64_t TopKScratch(int64_t length, int64_t k);

// One launch for rows of up to 256 elements, and one more for each further factor of 8.
cudaError_t LaunchTopK(const TopKArgs& args, cudaStream_t stream);

}  // namespace kernelwire::cuda
