#include <algorithm>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/grid.h"

namespace kernelwire::cuda {
namespace {

constexpr int kWarps = 4;
// Every block checks all the offsets, which spares a second launch, so there are few blocks.
constexpr unsigned kMaxBlocks = 128;
// A longer row of the page table would keep a warp waiting for load after load.
constexpr int kPagesPerWarp = 16 * kWarpSize;
constexpr int kLongTableThreads = 1024;

// A warp takes a sequence, or with kLongTable the whole block does. Its threads share the pages.
template <bool kLongTable>
__global__ void __launch_bounds__(kLongTableThreads)
    SequenceCheckKernel(const __grid_constant__ SequenceCheck check) {
  constexpr int kSharers = kLongTable ? kLongTableThreads : kWarpSize;
  const bool offsets_are_good = __syncthreads_and(check.CheckOffsets(threadIdx.x, blockDim.x)) != 0;
  const int rank = static_cast<int>(threadIdx.x % kSharers);
  for (int64_t index = (blockIdx.x * blockDim.x + threadIdx.x) / kSharers; index < check.batch;
       index += gridDim.x * blockDim.x / kSharers) {
    const Sequence sequence = check.Describe(index, offsets_are_good);
    const bool mine_are_good = check.CheckPages(index, sequence.kv_len, rank, kSharers);
    const bool pages_are_good =
        (kLongTable ? __syncthreads_and(mine_are_good) : __all_sync(~0U, mine_are_good)) != 0;
    if (rank == 0) check.Store(index, sequence, pages_are_good);
  }
}

}  // namespace

cudaError_t LaunchSequenceCheck(const SequenceCheck& check, cudaStream_t stream) {
  if (check.max_pages > kPagesPerWarp) {
    const unsigned blocks = std::min(BlocksFor(check.batch, 1), kMaxBlocks);
    SequenceCheckKernel<true><<<blocks, kLongTableThreads, 0, stream>>>(check);
  } else {
    const unsigned blocks = std::min(BlocksFor(check.batch, kWarps), kMaxBlocks);
    SequenceCheckKernel<false><<<blocks, kWarps * kWarpSize, 0, stream>>>(check);
  }
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
