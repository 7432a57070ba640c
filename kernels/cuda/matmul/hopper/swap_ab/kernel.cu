// The swap-AB kernel: a linear layer whose weights, usually quantized, are wgmma's A operand. A
// block takes one tile and one split of K. docs/matmul-kernels.md explains it.

#include <cutlass/arch/reg_reconfig.h>

#include <bit>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/hopper/tensor_map.h"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/epilogue.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/mainloop.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/producer.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/swap_ab.h"

namespace kernelwire::cuda::hopper {
namespace swap_ab {
namespace {

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerMultiprocessor)
    SwapAbLinear(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Config::Shared*>(memory);
  AdmitNextKernel();
  if (threadIdx.x == 0) {
    shared.weight_pipeline.Init(kConsumerWarps, Config::kHasBlocks ? 2 : 1);
    shared.row_pipeline.Init(kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    for (const Half& half : arguments.halves) cute::prefetch_tma_descriptor(&half.values);
    cute::prefetch_tma_descriptor(&arguments.a);
  }
  __syncthreads();

  const Work work(arguments);
  const int warp = Uniform(threadIdx.x / kWarpSize);
  if (warp < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    const int half = warp / kWarpgroupWarps;
    Accumulator<Config::kRows> accumulators;
    Mainloop<Config>(arguments, shared, half).Run(work.panels, accumulators);
    Publish<Config>(accumulators, half, shared.partials);
    Finish<Config::kType>(arguments, work, Config::kRows, shared.partials);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if (warp < kConsumerWarps + kWeightWarps) {
      LoadWeights<Config>(arguments, work, warp - kConsumerWarps, shared);
    } else {
      LoadRows<Config>(arguments, work, shared);
    }
  }
}

template <typename Config>
cudaError_t Run(const Arguments& arguments, const Launch& launch) {
  Grid grid = GridOf<Config>(arguments.schedule.size() * arguments.splits, arguments.splits);
  grid.shared_percent = kAllSharedMemoryPercent;
  return LaunchKernel<SwapAbLinear<Config>>(grid, launch, arguments);
}

template <DataType kType, DataType kWeightType>
auto* ForTileRows(int rows) {
  if (rows <= 16) return Run<Config<kType, kWeightType, 16>>;
  if (rows <= 32) return Run<Config<kType, kWeightType, 32>>;
  if constexpr (kWeightType != kType) {
    if (rows > 128) return Run<Config<kType, kWeightType, 256>>;
    if (rows > 64) return Run<Config<kType, kWeightType, 128>>;
  }
  return Run<Config<kType, kWeightType, 64>>;
}

template <DataType kType>
auto* ForWeightType(DataType type, int rows) {
  using enum DataType;
  if (type == kType) return ForTileRows<kType, kType>(rows);
  if (type == kInt4) return ForTileRows<kType, kInt4>(rows);
  if (type == kFp4E2M1) return ForTileRows<kType, kFp4E2M1>(rows);
  if (type == kInt8) return ForTileRows<kType, kInt8>(rows);
  return ForTileRows<kType, kFp8E4M3>(rows);
}

cudaError_t LaunchBestTiling(const Linear& linear, const Launch& launch) {
  const bool gated = linear.up.values != nullptr;
  const Product product = {.rows = linear.rows,
                           .columns = linear.columns,
                           .k = linear.k,
                           .weight_type = linear.weight_type,
                           .gated = gated,
                           .multiprocessors = launch.multiprocessors};
  const Tiling tiling = IsHalf(linear.weight_type) ? product.BestTiling(kMaxUnquantizedSwapAbRows)
                                                   : product.BestTiling();
  const auto rows = static_cast<int32_t>(linear.rows);
  const int64_t column_bytes = BytesOf(linear.weight_type, linear.k);
  Arguments arguments = {
      .halves = {{.weights = linear.weights},
                 {.weights = gated ? linear.up : linear.weights,
                  .first_column = gated ? 0 : kHalfColumns}},
      .residual = linear.residual,
      .c = linear.c,
      .schedule = {rows, linear.columns, tiling.rows, gated ? kHalfColumns : kTileColumns},
      .splits = tiling.splits,
      .rows = rows,
      .columns = linear.columns,
      .panels = static_cast<int32_t>(product.Panels()),
      .block_shift = linear.block_k < linear.k ? std::countr_zero<uint32_t>(linear.block_k) : 31,
      .last_block = linear.k / linear.block_k - 1,
      .weights_are_constant = linear.weights_are_constant,
      .gated = gated,
      .activation = FastActivation(linear.epilogue)};

  cudaError_t error = EncodeTensorMap({.data = linear.a.data,
                                       .row_bytes = BytesOf(linear.a.type, linear.k),
                                       .axes = {{{rows, BytesOf(linear.a.type, linear.a.stride)}}}},
                                      tiling.rows, &arguments.a);
  for (Half& half : arguments.halves) {
    if (error != cudaSuccess) break;
    const int64_t stride_bytes = BytesOf(linear.weight_type, half.weights.column_stride);
    error = EncodeTensorMap({.data = half.weights.values,
                             .row_bytes = column_bytes,
                             .axes = {{{linear.columns, stride_bytes}}}},
                            kHalfColumns, &half.values);
  }
  if (error != cudaSuccess) return error;
  auto* const run = linear.a.type == DataType::kFloat16
                        ? ForWeightType<DataType::kFloat16>(linear.weight_type, tiling.rows)
                        : ForWeightType<DataType::kBFloat16>(linear.weight_type, tiling.rows);
  return run(arguments, launch);
}

}  // namespace
}  // namespace swap_ab

cudaError_t LaunchSwapAbLinear(const Linear& linear, const Launch& launch) {
  return swap_ab::LaunchBestTiling(linear, launch);
}

}  // namespace kernelwire::cuda::hopper
