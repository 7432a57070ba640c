#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/launch_site.h"

namespace kernelwire::cuda {

// The most that a thread loads or stores at once.
inline constexpr int kMaxWordBytes = 16;

// Calls work(item) for each item below work.items(), neighbouring items in neighbouring threads.
// An optional work.writes_float32() can let the next kernel start early: see overlapped_launch.cuh.
// It is defined in for_each.cuh, and instantiated in the folder of the work's family.
template <typename Work>
cudaError_t ForEach(const Work& work, LaunchSite site);

}  // namespace kernelwire::cuda
