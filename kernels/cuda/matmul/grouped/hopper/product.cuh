#pragma once

// The grouped product: persistent blocks of producer warps and consumer warpgroups.

#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/hopper/tensor_map.h"
#include "kernels/cuda/matmul/grouped/hopper/config.cuh"
#include "kernels/cuda/matmul/grouped/hopper/epilogue.cuh"
#include "kernels/cuda/matmul/grouped/hopper/mainloop.cuh"
#include "kernels/cuda/matmul/grouped/hopper/producer.cuh"

namespace kernelwire::cuda::hopper {
namespace grouped {

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerMultiprocessor)
    GroupedProductKernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Config::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.weight_pipeline.Init(Config::kConsumerWarps);
    shared.row_pipeline.Init(Config::kConsumerWarps, Config::kGatherWarps * kWarpSize);
    shared.queue.Init(Config::kConsumerWarps + Config::kGatherWarps);
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == kWarpSize) {
    cute::prefetch_tma_descriptor(&arguments.weights);
  }
  __syncthreads();
  const int warp = Uniform(Warp());
  if (!Config::kIsTall && arguments.guesses_first_item && warp == Config::kConsumerWarps) {
    PrefetchLikelyWeights<Config>(arguments);
  }
  // The first product admits the second only after this wait, so that one finds the tiles ready.
  if (!arguments.starts_early) AwaitEarlierKernels();
  if (!Config::kIsTall && arguments.counts_items) AdmitNextKernel();

  if (warp < Config::kConsumerWarps) {
    if constexpr (Config::kIsTall) cutlass::arch::warpgroup_reg_alloc<232>();
    Mainloop<Config> mainloop(arguments, shared);
    shared.queue.ForEach([&](const Work& work) {
      TileWriter<Config> writer(arguments, work, shared);
      typename Config::Accumulators accumulators;
      mainloop.Run(work, accumulators);
      writer.Write(accumulators);
    });
  } else {
    if constexpr (Config::kIsTall) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == Config::kConsumerWarps) {
      LoadWeights<Config>(arguments, shared);
    } else {
      GatherRows<Config>(arguments, ThreadInWarpgroup() - kWarpSize, shared);
    }
  }
}

template <typename Config>
cudaError_t Run(const GroupedProduct& product, const SortedPairs& sorted, const Launch& launch) {
  static_assert(BlocksThatFit(sizeof(typename Config::Shared)) >= Config::kBlocksPerMultiprocessor);
  const TensorRef& b = product.b.values;
  const TensorRef& bias = product.bias;
  const bool starts_early = product.number > 0 && product.weights_are_constant;
  // With three pairs for each expert, even routing leaves few without any. The two products of a
  // route must agree on this.
  const bool is_dense = sorted.size() >= 3 * sorted.experts;
  const auto first_items = static_cast<uint32_t>(CeilDiv(2 * b.dim(1), Config::kColumns));
  Arguments arguments = {
      .sorted = sorted,
      .items_taken = sorted.items_taken + product.number,
      .a = product.a,
      .scales = FactorTable::Of(product.b.scale, b),
      .zero_points = FactorTable::Of(product.b.zero_point, b),
      .bias = {.data = bias.data, .type = bias.type, .stride = bias.strides[0]},
      .bias_column_stride = bias.strides[1],
      .c = product.c,
      .k = static_cast<int32_t>(b.dim(1)),
      .steps = static_cast<uint32_t>(CeilDiv(b.dim(1), kStepK)),
      .last_half_step = static_cast<uint32_t>((b.dim(1) - 1) / (kStepK / 2)),
      .columns = static_cast<int32_t>(product.gate ? b.dim(2) / 2 : b.dim(2)),
      .column_tiles = static_cast<int32_t>(CeilDiv(b.dim(2), Config::kColumns)),
      .expert_mask = b.stride(0) == 0 ? 0 : -1,
      .starts_early = starts_early,
      .fills_lines = BytesOf(b.type, b.stride(2)) % kPanelBytes == 0,
      .guesses_first_item = is_dense && product.number == 0 && product.weights_are_constant,
      .counts_items = is_dense && product.gate,
      .awaited_items = is_dense && starts_early ? first_items : 0,
      .gated = product.gate.has_value(),
      .gate = product.gate.value_or(SwishGate())};
  const cudaError_t error = EncodeTensorMap({.data = b.data,
                                             .row_bytes = BytesOf(b.type, b.dim(1)),
                                             .axes = {{{b.dim(2), BytesOf(b.type, b.stride(2))},
                                                       {b.dim(0), BytesOf(b.type, b.stride(0))}}}},
                                            {Config::kColumns / 2}, &arguments.weights);
  if (error != cudaSuccess) return error;
  Grid grid = GridOf<Config>(std::min(sorted.max_tiles * arguments.column_tiles,
                                      launch.multiprocessors * Config::kBlocksPerMultiprocessor));
  grid.shared_percent = kAllSharedMemoryPercent;
  return LaunchKernel<GroupedProductKernel<Config>>(grid, launch, arguments);
}

template <DataType kType, DataType kWeightType>
auto* ForTileRows(int rows) {
  using Tall = Config<kType, kWeightType, true>;
  return rows == Tall::kRows ? Run<Tall> : Run<Config<kType, kWeightType, false>>;
}

template <DataType kType>
auto* ForWeightType(DataType type, int rows) {
  using enum DataType;
  if (type == kInt4) return ForTileRows<kType, kInt4>(rows);
  if (type == kInt8) return ForTileRows<kType, kInt8>(rows);
  if (type == kFp8E4M3) return ForTileRows<kType, kFp8E4M3>(rows);
  if (type == kFp4E2M1) return ForTileRows<kType, kFp4E2M1>(rows);
  return ForTileRows<kType, kType>(rows);
}

}  // namespace grouped

template <DataType kType>
cudaError_t LaunchGroupedProduct(const GroupedProduct& product, const SortedPairs& sorted,
                                 const Launch& launch) {
  return grouped::ForWeightType<kType>(product.b.values.type, sorted.tile_rows)(product, sorted,
                                                                                launch);
}

}  // namespace kernelwire::cuda::hopper
