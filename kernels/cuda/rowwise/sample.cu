#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/cuda/grid.h"
#include "kernels/cuda/rowwise/histogram.cuh"
#include "kernels/cuda/rowwise/rowwise.h"
#include "kernels/cuda/thread_group.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kMinThreads = 128;  // Fewer would be slow to clear and add up a histogram.
constexpr int kMaxThreads = 1024;

// A block takes one row.
__global__ void __launch_bounds__(kMaxThreads)
    SampleKernel(const __grid_constant__ SampleRows op, int64_t first_row) {
  __shared__ SharedHistogram<OneBlock> histogram;
  op.Run(ThreadGroup(), histogram, first_row + blockIdx.x);
}

}  // namespace

cudaError_t LaunchSample(const SampleRows& op, cudaStream_t stream) {
  const int64_t threads =
      std::clamp<int64_t>(CeilDiv(op.length(), 2 * kFragmentSize), kMinThreads, kMaxThreads);
  for (int64_t row = 0; row < op.tasks();) {
    const unsigned blocks = BlocksFor(op.tasks() - row, 1);
    SampleKernel<<<blocks, std::bit_ceil(static_cast<unsigned>(threads)), 0, stream>>>(op, row);
    row += blocks;
  }
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
