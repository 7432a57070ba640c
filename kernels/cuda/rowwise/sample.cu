#include <algorithm>
#include <cstdint>

#include "kernels/cuda/overlapped_launch.cuh"
#include "kernels/cuda/rowwise/row_space.h"
#include "kernels/cuda/rowwise/sample.h"
#include "kernels/cuda/rowwise/sampling_group.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kMinThreads = 128;  // Fewer would be slow to clear and add up a histogram.
constexpr int kMaxThreads = SamplingGroup::kMaxThreads;

__global__ void __launch_bounds__(kMaxThreads, 1)
    SampleKernel(const __grid_constant__ SampleRows op, int64_t first_row) {
  FollowEarlierKernels(op.scores != nullptr || op.logprobs != nullptr || op.top_count > 0);
  SamplingGroup group;
  op.Run(group, first_row + blockIdx.x);
}

__global__ void __launch_bounds__(kMaxThreads, 1)
    RadixTopKKernel(const __grid_constant__ TopKArgs args, int64_t first_row) {
  FollowEarlierKernels(args.values.type == DataType::kFloat32);
  const int64_t row = first_row + blockIdx.x;
  const auto k = static_cast<int>(args.k());
  SamplingGroup group;
  StripedRow striped(group, LogitRow(RowOf(args.x, row)));
  striped.FindBest();
  Shortlist shortlist(striped);
  shortlist.KeepBest(k);
  for (int place = group.rank(); place < k; place += group.size()) {
    args.Write<float>(row, place, shortlist.AtPlace(place).index);
  }
}

// The largest clusters of which an H100 holds one for every row at once.
unsigned ClusterBlocks(int64_t rows) {
  if (rows <= 12) return 8;
  return rows <= 28 ? 4 : 2;
}

template <auto kKernel, typename Op>
cudaError_t LaunchOnRows(const Op& op, int64_t rows, BlocksPerRow blocks, LaunchSite site) {
  const bool has_cluster = blocks == BlocksPerRow::kCluster && HasHopperCode<kKernel>();
  const unsigned cluster_blocks = has_cluster ? ClusterBlocks(rows) : 1;
  const int64_t members = CeilDiv(op.length(), 2 * kFragmentSize * cluster_blocks);
  const unsigned threads = PowerOfTwoFor(std::max<int64_t>(members, kMinThreads), kMaxThreads);
  cudaError_t error = cudaSuccess;
  for (int64_t row = 0; row < rows && error == cudaSuccess;) {
    const unsigned count = BlocksFor(rows - row, 1);
    error = LaunchOverlapped<kKernel>({.blocks = dim3(count, cluster_blocks),
                                       .threads = threads,
                                       .cluster_blocks = cluster_blocks},
                                      site, op, row);
    row += count;
  }
  return error;
}

}  // namespace

cudaError_t LaunchSample(const SampleRows& op, BlocksPerRow blocks, LaunchSite site) {
  return LaunchOnRows<SampleKernel>(op, op.tasks(), blocks, site);
}

cudaError_t LaunchRadixTopK(const TopKArgs& args, BlocksPerRow blocks, LaunchSite site) {
  return LaunchOnRows<RadixTopKKernel>(args, RowCount(args.x), blocks, site);
}

}  // namespace kernelwire::cuda
