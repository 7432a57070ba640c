#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

// Runs a check that has no page table. An encoder does so in every layer, where it could take a
// third as long as the attention. So it has a thread for each sequence, and overlaps its launch
// with those before and after.
cudaError_t LaunchLengthCheck(const SequenceCheck& check, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
