#pragma once

// The prefill kernel: persistent and warp-specialized, with one thread block on each SM. A producer
// warpgroup feeds consumer warpgroups through rings in shared memory. docs/attention-kernels.md
// explains it.

#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>

#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/hopper/operand_maps.h"
#include "kernels/cuda/attention/hopper/prefill/config.cuh"
#include "kernels/cuda/attention/hopper/prefill/consumer.cuh"
#include "kernels/cuda/attention/hopper/prefill/producer.cuh"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper {

// The keys and values of one section of heads (see Schedule) get 1 / kSectionsPerL2 of L2. Larger
// sections measured slower.
inline constexpr int kSectionsPerL2 = 6;

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    Prefill(const __grid_constant__ typename Config::Arguments arguments) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Config::Shared*>(memory);

  constexpr int kConsumerWarps = Config::kConsumers * kWarpgroupWarps;
  if (threadIdx.x == 0) {
    shared.tile_pipeline.Init(kConsumerWarps + Producer<Config>::kFollowerWarps);
    for (auto& pipeline : shared.q_pipelines) pipeline.Init(kWarpgroupWarps);
    shared.k.Init(kConsumerWarps);
    shared.v.Init(kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(&arguments.q_map);
    cute::prefetch_tma_descriptor(&arguments.cache.k);
    cute::prefetch_tma_descriptor(&arguments.cache.v);
  }
  __syncthreads();
  AwaitEarlierKernels();

  const int warp = Uniform(threadIdx.x / 32);
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    Producer<Config>(arguments, shared).Run(warp);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    Consumer<Config>(arguments.params, shared, warp / kWarpgroupWarps - 1).Run();
  }
}

// For FP8, params.v is what TransposeValues wrote.
template <DataType kType, Tiling kTiling>
cudaError_t LaunchTiled(const AttentionParams& params, const Launch& launch) {
  using Config = PrefillConfig<kType, kTiling>;
  typename Config::Arguments arguments{.params = params,
                                       .schedule = {params, launch.l2_bytes / kSectionsPerL2},
                                       .tiles_started = launch.counters};
  cudaError_t error = arguments.cache.Encode(params, Config::kBlockKeys);
  if (Config::kFp8 && error == cudaSuccess) {
    const auto keys = static_cast<int32_t>(params.v.row_stride);
    error = EncodeTensorMap(params.v, {params.batch, params.v_head_dim, params.kv_heads, keys},
                            Config::kHeadDim, &arguments.cache.v);
  }
  if (error == cudaSuccess) {
    error =
        EncodeTensorMap(params.q, {params.batch, params.q_rows, params.q_heads, params.head_dim},
                        kWarpgroupRows, &arguments.q_map);
  }
  if (error != cudaSuccess) return error;
  const int blocks = std::min(arguments.schedule.size(), launch.multiprocessors);
  return LaunchKernel<Prefill<Config>>(GridOf<Config>(blocks), launch, arguments);
}

// The tilings that measured fastest on an H100.
inline constexpr Tiling kPlain64{
    .head_dim = 64, .consumers = 3, .block_keys = 128, .q_stages = 2, .kv_stages = 4};
inline constexpr Tiling kPlain128{.head_dim = 128,
                                  .consumers = 2,
                                  .block_keys = 128,
                                  .q_stages = 1,
                                  .kv_stages = 3,
                                  .q_in_registers = true};
inline constexpr Tiling kPlain256{
    .head_dim = 256, .consumers = 2, .block_keys = 64, .q_stages = 1, .kv_stages = 2};

// Small blocks keep the general kernels' code small.
constexpr Tiling General(int head_dim) {
  return {.head_dim = head_dim,
          .consumers = 2,
          .block_keys = head_dim <= 128 ? 64 : 32,
          .q_stages = 1,
          .kv_stages = 4,
          .general = true};
}

template <DataType kType>
cudaError_t LaunchPrefill(const AttentionParams& params, const Launch& launch) {
  const int head_dim = std::max(params.head_dim, params.v_head_dim);
  if (AltersScores(params) || params.dropout > 0) {
    if (head_dim <= 64) return LaunchTiled<kType, General(64)>(params, launch);
    if (head_dim <= 128) return LaunchTiled<kType, General(128)>(params, launch);
    return LaunchTiled<kType, General(256)>(params, launch);
  }
  if (head_dim <= 64) return LaunchTiled<kType, kPlain64>(params, launch);
  if (head_dim <= 128) return LaunchTiled<kType, kPlain128>(params, launch);
  return LaunchTiled<kType, kPlain256>(params, launch);
}

}  // namespace kernelwire::cuda::hopper
