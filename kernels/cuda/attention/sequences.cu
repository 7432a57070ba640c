#include <algorithm>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/grid.h"

namespace kernelwire::cuda {
namespace {

constexpr int kWarps = 4;
// Every block checks all the offsets, which spares a second launch, so there are few blocks.
constexpr unsigned kMaxBlocks = 128;

// A warp takes a sequence, and its lanes share that sequence's pages.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    SequenceCheckKernel(const __grid_constant__ SequenceCheck check) {
  const bool offsets_are_good = __syncthreads_and(check.CheckOffsets(threadIdx.x, blockDim.x)) != 0;
  const int lane = static_cast<int>(threadIdx.x % kWarpSize);
  for (int64_t index = blockIdx.x * kWarps + threadIdx.x / kWarpSize; index < check.batch;
       index += int64_t{gridDim.x} * kWarps) {
    const Sequence sequence = check.Describe(index, offsets_are_good);
    const bool pages_are_good =
        __all_sync(~0U, check.CheckPages(index, sequence.kv_len, lane, kWarpSize)) != 0;
    if (lane == 0) check.Store(index, sequence, pages_are_good);
  }
}

}  // namespace

cudaError_t LaunchSequenceCheck(const SequenceCheck& check, cudaStream_t stream) {
  const unsigned blocks = std::min(BlocksFor(check.batch, kWarps), kMaxBlocks);
  SequenceCheckKernel<<<blocks, kWarps * kWarpSize, 0, stream>>>(check);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
