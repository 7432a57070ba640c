#pragma once

// The prefill kernel: a persistent block on each multiprocessor, in which a producer warpgroup
// feeds consumer warpgroups through rings in shared memory. docs/attention-kernels.md explains it.

#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>
#include <numbers>
#include <numeric>

#include "kernels/cuda/attention/hopper/consumer.cuh"
#include "kernels/cuda/attention/hopper/prefill.h"
#include "kernels/cuda/attention/hopper/prefill_config.cuh"
#include "kernels/cuda/attention/hopper/producer.cuh"
#include "kernels/cuda/attention/hopper/tensor_map.h"

namespace kernelwire::cuda::hopper {

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    Prefill(const __grid_constant__ typename Config::Arguments arguments) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Config::Shared*>(memory);

  constexpr int kConsumerWarps = Config::kConsumers * kWarpgroupWarps;
  if (threadIdx.x == 0) {
    shared.tile_pipeline.Init(kConsumerWarps + Producer<Config>::kFollowerWarps);
    for (auto& pipeline : shared.q_pipelines) pipeline.Init(kWarpgroupWarps);
    shared.k_pipeline.Init(kConsumerWarps);
    shared.v_pipeline.Init(kConsumerWarps);
    Barrier::init(&shared.v_tail_loaded, 1);
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(&arguments.q_map);
    cute::prefetch_tma_descriptor(&arguments.k_map);
    cute::prefetch_tma_descriptor(&arguments.v_map);
  }
  __syncthreads();

  const int warp = Uniform(threadIdx.x / 32);
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    Producer<Config>(arguments, shared).Run(warp);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    Consumer<Config>(arguments, shared, warp / kWarpgroupWarps - 1).Run();
  }
}

template <typename Element, Tiling kTiling>
cudaError_t LaunchTiled(const AttentionParams& params, const Launch& launch) {
  using Config = PrefillConfig<Element, kTiling>;
  constexpr int kSharedBytes = sizeof(typename Config::Shared);
  static_assert(kSharedBytes <= 227 * 1024);
  static const cudaError_t configured = cudaFuncSetAttribute(
      Prefill<Config>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  if (configured != cudaSuccess) return configured;

  const bool paged = params.page_table != nullptr;
  typename Config::Arguments arguments{
      .params = params,
      .schedule = {params, /*section_bytes=*/launch.l2_bytes / 6},
      .tiles_started = launch.counter,
      .kv_box_rows = paged ? std::gcd(params.kv_rows, Config::kBlockKeys) : Config::kBlockKeys,
      .scale_log2 = static_cast<float>(params.scale * std::numbers::log2e)};
  const int32_t kv_outer = paged ? params.pages : params.batch;
  for (const cudaError_t error :
       {EncodeTensorMap(params.q, {params.batch, params.q_rows, params.q_heads, params.head_dim},
                        kWarpgroupRows, &arguments.q_map),
        EncodeTensorMap(params.k, {kv_outer, params.kv_rows, params.kv_heads, params.head_dim},
                        arguments.kv_box_rows, &arguments.k_map),
        EncodeTensorMap(params.v, {kv_outer, params.kv_rows, params.kv_heads, params.v_head_dim},
                        arguments.kv_box_rows, &arguments.v_map)}) {
    if (error != cudaSuccess) return error;
  }
  const int blocks = std::min(arguments.schedule.size(), launch.multiprocessors);
  Prefill<Config><<<blocks, Config::kThreads, kSharedBytes, launch.stream>>>(arguments);
  return cudaGetLastError();
}

template <DataType kType>
cudaError_t LaunchPrefillOf(const AttentionParams& params, const Launch& launch) {
  using Element = std::conditional_t<kType == DataType::kFloat16, cute::half_t, cute::bfloat16_t>;
  const int head_dim = std::max(params.head_dim, params.v_head_dim);
  const bool general = AltersScores(params) || params.dropout > 0 || params.k_scale.present() ||
                       !(static_cast<float>(params.scale) > 0);
  if (general) {
    if (head_dim <= 64) return LaunchTiled<Element, GeneralTiling(64)>(params, launch);
    if (head_dim <= 128) return LaunchTiled<Element, GeneralTiling(128)>(params, launch);
    return LaunchTiled<Element, GeneralTiling(256)>(params, launch);
  }
  if (head_dim <= 64) return LaunchTiled<Element, kPlain64>(params, launch);
  if (head_dim <= 128) return LaunchTiled<Element, kPlain128>(params, launch);
  return LaunchTiled<Element, kPlain256>(params, launch);
}

}  // namespace kernelwire::cuda::hopper
