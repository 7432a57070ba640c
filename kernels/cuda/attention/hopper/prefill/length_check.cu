#include <algorithm>
#include <cstdint>

#include "kernels/cuda/attention/hopper/prefill/length_check.h"
#include "kernels/cuda/grid.h"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kThreads = 512;

// Every block checks all the offsets, which spares a second launch.
__global__ void __launch_bounds__(kThreads)
    CheckLengths(const __grid_constant__ SequenceCheck check) {
  AwaitEarlierKernels();
  AdmitNextKernel();
  const bool offsets_are_good = __syncthreads_and(check.CheckOffsets(threadIdx.x, kThreads)) != 0;
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x; index < check.batch;
       index += gridDim.x * kThreads) {
    check.Store(index, check.Describe(index, offsets_are_good), /*pages_are_good=*/true);
  }
}

}  // namespace

cudaError_t LaunchLengthCheck(const SequenceCheck& check, const Launch& launch) {
  const unsigned blocks =
      std::min<unsigned>(BlocksFor(check.batch, kThreads), launch.multiprocessors);
  return LaunchKernel<CheckLengths>(
      {.blocks = blocks, .threads = kThreads, .shared_percent = kAllSharedMemoryPercent}, launch,
      check);
}

}  // namespace kernelwire::cuda::hopper
