#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <variant>

#include "kernels/cuda/grid.h"
#include "kernels/cuda/overlapped_launch.cuh"
#include "kernels/cuda/rowwise/rowwise.h"
#include "kernels/cuda/rowwise/sample.h"
#include "kernels/cuda/thread_group.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kMaxGroupSize = 1024;
constexpr unsigned kBlockSizeOfSmallGroups = 4 * kWarpSize;

template <typename Number, typename Op>
__global__ void __launch_bounds__(kMaxGroupSize)
    RowsKernel(const __grid_constant__ Op op, int64_t tasks) {
  FollowEarlierKernels(/*writes_float32=*/true);
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t task = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; task < tasks; task += step) {
    op.template Run<Number>(ThreadGroup(), task);
  }
}

// A few rows finish soonest with a fragment per thread. Many fill the device anyway, and then
// smaller groups spend less of their time at barriers.
unsigned GroupSize(int64_t tasks, int64_t length) {
  constexpr int64_t kManyTasks = 1024;
  const int64_t threads = CeilDiv(length, kFragmentSize * (tasks < kManyTasks ? 1 : 4));
  // Short rows share a warp, rather than leave most of its lanes idle.
  const int64_t least = std::clamp<int64_t>(CeilDiv(length, kFragmentSize), 1, kWarpSize);
  return std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(threads, least, kMaxGroupSize)));
}

template <typename Number, typename Op>
cudaError_t LaunchAs(const Op& op, LaunchSite site) {
  const int64_t tasks = op.tasks();
  const unsigned group_size = GroupSize(tasks, op.length());
  const dim3 block(group_size, group_size <= kWarpSize ? kBlockSizeOfSmallGroups / group_size : 1);
  return LaunchOverlapped<RowsKernel<Number, Op>>({BlocksFor(tasks, block.y), block}, site, op,
                                                  tasks);
}

template <typename Op>
cudaError_t Launch(const Op& op, LaunchSite site) {
  if (const std::optional<cudaError_t> launched = LaunchFloatRows(op, site)) return *launched;
  if constexpr (kTakesIntegers<Op>) {
    if (op.number == DataType::kInt64) return LaunchAs<int64_t>(op, site);
  }
  if (op.number == DataType::kFloat64) return LaunchAs<double>(op, site);
  return LaunchAs<float>(op, site);
}

cudaError_t Launch(const SampleRows& op, LaunchSite site) {
  return LaunchSample(op, BlocksPerRow::kOne, site);
}

}  // namespace

cudaError_t LaunchRows(const RowOp& op, LaunchSite site) {
  return std::visit([site](const auto& rows) { return Launch(rows, site); }, op);
}

}  // namespace kernelwire::cuda
