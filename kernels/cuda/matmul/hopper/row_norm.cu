#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/hopper/row_norm.cuh"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kMaxThreads = 512;

// A block takes one row.
template <DataType kType, int kThreads>
__global__ void __launch_bounds__(kThreads)
    NormalizeRows(const __grid_constant__ Linear linear, const Rows y) {
  AdmitNextKernel();
  const auto* scale = static_cast<const uint4*>(linear.norm.scale);
  if (scale != nullptr && blockIdx.x == 0) {  // More would queue for the same lines.
    ForEachVector<kThreads>(linear, [&](int index) {
      asm volatile("prefetch.global.L2 [%0];" : : "l"(scale + index));
    });
  }
  AwaitEarlierKernels();
  auto* row = reinterpret_cast<uint4*>(static_cast<uint16_t*>(y.data) + blockIdx.x * y.stride);
  NormalizeRow<kType, kThreads>(
      linear, blockIdx.x, [&](int index) { return scale[index]; },
      [&](int index, uint4 vector) { row[index] = vector; });
}

// With the fewest threads, from kThreads on, that have at most a vector each.
template <int kThreads>
cudaError_t Run(const Linear& linear, const Rows& y, const Launch& launch) {
  if constexpr (kThreads < kMaxThreads) {
    if (linear.k > kThreads * kVectorElements) return Run<2 * kThreads>(linear, y, launch);
  }
  const Grid grid{.blocks = dim3(static_cast<unsigned>(linear.rows)), .threads = kThreads};
  return linear.a.type == DataType::kFloat16
             ? LaunchKernel<NormalizeRows<DataType::kFloat16, kThreads>>(grid, launch, linear, y)
             : LaunchKernel<NormalizeRows<DataType::kBFloat16, kThreads>>(grid, launch, linear, y);
}

}  // namespace

cudaError_t LaunchRowNorm(const Linear& linear, const Rows& y, const Launch& launch) {
  return Run<64>(linear, y, launch);
}

}  // namespace kernelwire::cuda::hopper
