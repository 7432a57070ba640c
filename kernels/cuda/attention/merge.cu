#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/grid.h"

namespace kernelwire::cuda {
namespace {

constexpr int kWarps = 8;

// A warp takes one head of one row.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    MergeKernel(const __grid_constant__ MergeParams params) {
  for (int64_t vector = blockIdx.x * kWarps + threadIdx.x / kWarpSize; vector < params.vectors();
       vector += int64_t{gridDim.x} * kWarps) {
    params.Merge(vector, threadIdx.x % kWarpSize, kWarpSize);
  }
}

}  // namespace

cudaError_t LaunchMergeAttention(const MergeParams& params, cudaStream_t stream) {
  MergeKernel<<<BlocksFor(params.vectors(), kWarps), kWarps * kWarpSize, 0, stream>>>(params);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
