#include <algorithm>
#include <cstdint>

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/overlapped_launch.cuh"
#include "kernels/cuda/rowwise/histogram.cuh"
#include "kernels/cuda/rowwise/row_space.h"
#include "kernels/cuda/rowwise/sample.h"

namespace kernelwire::cuda {
namespace {

constexpr int kMinThreads = 128;  // Fewer would be slow to clear and add up a histogram.
constexpr int kMaxThreads = 512;  // More would have too few registers.

__global__ void __launch_bounds__(kMaxThreads, 1)
    SampleKernel(const __grid_constant__ SampleRows op, int64_t first_row) {
  __shared__ SharedHistogram histogram;
  FollowEarlierKernels(/*writes_float32=*/false);
  op.Run(ClusterGroup(), histogram, first_row + blockIdx.x);
}

// The cluster's first block collects the k elements, and places each by counting those above it.
__global__ void __launch_bounds__(kMaxThreads, 1)
    RadixTopKKernel(const __grid_constant__ TopKArgs args, int64_t first_row) {
  __shared__ SharedHistogram histogram;
  __shared__ uint64_t ranks[kMaxRadixTopK];
  __shared__ unsigned count;
  if (threadIdx.x == 0) count = 0;
  FollowEarlierKernels(args.values.type == DataType::kFloat32);
  const int64_t row = first_row + blockIdx.x;
  const ClusterGroup group;
  Shortlist<ClusterGroup> shortlist(group, LogitRow(RowOf(args.x, row)));
  shortlist.KeepBest(histogram, static_cast<uint32_t>(args.k()));
  shortlist.ForEachFragment([&](uint32_t begin, const Fragment<float>& fragment) {
    ForEachIndex([&](int i) {
      if (!shortlist.Admits(fragment[i], begin + i)) return;
      const unsigned slot = atomicAdd(Cluster::Peer(&count, 0), 1U);
      *Cluster::Peer(&ranks[slot], 0) = shortlist.RankOf(fragment[i], begin + i);
    });
  });
  Cluster::SyncAll();
  for (unsigned own = threadIdx.x; own < count; own += blockDim.x) {
    int place = 0;
    for (unsigned other = 0; other < count; ++other) place += ranks[other] > ranks[own];
    args.Write<float>(row, place, shortlist.TokenOf(ranks[own]));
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
