#include <cstdint>

#include "kernels/cuda/hopper/cluster_group.cuh"
#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/rowwise/histogram.cuh"
#include "kernels/cuda/rowwise/hopper/sample.h"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads) ClusterSample(const __grid_constant__ SampleRows op) {
  __shared__ SharedHistogram<Cluster> histogram;
  op.Run(ClusterGroup(), histogram, blockIdx.y);
}

// The largest clusters of which an H100 holds one for every row at once.
unsigned ClusterBlocks(int64_t rows) {
  if (rows <= 12) return 8;
  return rows <= 28 ? 4 : 2;
}

}  // namespace

cudaError_t LaunchClusterSample(const SampleRows& op, cudaStream_t stream) {
  if (op.tasks() == 0) return cudaSuccess;
  const unsigned blocks = ClusterBlocks(op.tasks());
  return LaunchKernel<ClusterSample>(
      {.blocks = dim3(blocks, op.tasks()), .threads = kThreads, .cluster_blocks = blocks},
      {.stream = stream}, op);
}

}  // namespace kernelwire::cuda::hopper
