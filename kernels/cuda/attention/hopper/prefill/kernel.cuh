#pragma once

// The prefill kernel: persistent and warp-specialized, mostly with one thread block on each SM. A
// producer warpgroup feeds consumer warpgroups through rings in shared memory.
// docs/attention-kernels.md explains it.

#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>

#include "kernels/cuda/attention/hopper/operand_maps.h"
#include "kernels/cuda/attention/hopper/prefill/config.cuh"
#include "kernels/cuda/attention/hopper/prefill/consumer.cuh"
#include "kernels/cuda/attention/hopper/prefill/prefill.h"
#include "kernels/cuda/attention/hopper/prefill/producer.cuh"
#include "kernels/cuda/attention/hopper/prefill/widener.cuh"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper {

// The keys and values of one section of heads (see Schedule) get 1 / kSectionsPerL2 of L2. Larger
// sections measured slower.
inline constexpr int kSectionsPerL2 = 6;

// The arithmetic after which an SM changes blocks in a long launch: about a millisecond's.
inline constexpr double kLifetimeFlops = 6e9;

template <typename Config>
CUTE_DEVICE void InitPipelines(typename Config::Shared& shared) {
  constexpr int kWidenerWarps = Config::kFp8Cache ? kWarpgroupWarps : 0;
  shared.tile_pipeline.Init(Config::kConsumerWarps + Producer<Config>::kFollowerWarps +
                            kWidenerWarps);
  for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
    shared.q_pipelines[consumer].Init(kWarpgroupWarps);
    if constexpr (Config::kGeneral) shared.mask_pipelines[consumer].Init(kWarpgroupWarps);
  }
  shared.k.Init(Config::kConsumerWarps, std::max(kWidenerWarps, 1));
  shared.v.Init(Config::kConsumerWarps, std::max(kWidenerWarps, 1));
  if constexpr (Config::kFp8Cache) {
    shared.fp8_k.Init(kWidenerWarps);
    shared.fp8_v.Init(kWidenerWarps);
  }
  cutlass::arch::fence_barrier_init();
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    Prefill(const __grid_constant__ typename Config::Arguments arguments) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Config::Shared*>(memory);

  if (threadIdx.x == 0) {
    InitPipelines<Config>(shared);
  } else if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(&arguments.q_map);
    cute::prefetch_tma_descriptor(&arguments.cache.k);
    cute::prefetch_tma_descriptor(&arguments.cache.v);
    if constexpr (Config::kStagesOutput) cute::prefetch_tma_descriptor(&arguments.o_map);
    if (arguments.params.mask.present()) cute::prefetch_tma_descriptor(&arguments.mask_map);
  }
  __syncthreads();
  AwaitEarlierKernels();
  AdmitNextKernel();
  if (blockIdx.x < arguments.scheduler.first_block) return ReportBadSequences(arguments.check);

  const int warp = Uniform(Warp());
  const int warpgroup = warp / kWarpgroupWarps;
  if (warpgroup < Config::kFirstConsumer) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if constexpr (Config::kFp8Cache) {
      if (warpgroup == 1) return Widener<Config>(arguments.params, shared).Run();
    }
    Producer<Config>(arguments, shared).Run(warp);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    Consumer<Config>(arguments, shared, warpgroup - Config::kFirstConsumer).Run();
    if constexpr (Config::kStagesOutput) cute::tma_store_wait<0>();
  }
}

inline cudaError_t EncodeMaskMap(const AttentionParams& params, MaskBox box, CUtensorMap* map) {
  const AttentionTensor& mask = params.mask;
  if (!mask.present()) return cudaSuccess;
  const MaskShape shape = MaskShape::Of(params);
  const int32_t columns = mask.last_stride != 0 ? shape.keys : kPanelBytes * 8 / BitsOf(mask.type);
  return EncodeTensorMap(mask, {shape.outer, shape.rows, shape.heads, columns}, {box.rows}, map);
}

template <DataType kType, Tiling kTiling>
cudaError_t LaunchTiled(const PrefillCall& call) {
  using Config = PrefillConfig<kType, kTiling>;
  const auto& [params, check, unchecked, mean, mask_ranges, split_scratch, launch] = call;
  const auto partials = PartialRows::In(split_scratch, params, mean.Splits(kTiling, launch));
  const typename Config::TileSchedule schedule(params, launch.l2_bytes / kSectionsPerL2,
                                               partials.splits);
  const int tiles = schedule.MostTiles(params);
  const int resident = std::min(tiles, launch.multiprocessors * Config::kBlocksPerSm);

  constexpr int kBlockScores = Config::kConsumers * kWarpgroupRows * Config::kBlockKeys;
  constexpr double kLifetimeScores =
      kLifetimeFlops / Config::kBlocksPerSm / (2 * (Config::kHeadDim + Config::kValueDim));
  const double lifetimes =
      std::min<double>(mean.likely_scores() / kLifetimeScores, tiles - resident);
  const int spare = lifetimes > resident ? static_cast<int>(lifetimes) : 0;
  const int reporters = check.batch > 0 ? 1 : 0;

  // Each TMA instruction takes its warp long, so boxes are as tall as the rows' order allows.
  const bool has_groups = params.q_heads != params.kv_heads;
  typename Config::Arguments arguments{
      .params = params,
      .partial_states = partials.states,
      .check = check,
      .scheduler = {.schedule = schedule,
                    .unchecked = unchecked,
                    .mask_ranges = mask_ranges,
                    .counters = launch.counters,
                    .first_block = static_cast<uint32_t>(reporters),
                    .resident_blocks = static_cast<uint32_t>(resident),
                    .spare_blocks = static_cast<uint32_t>(spare),
                    .lifetime = static_cast<int32_t>(kLifetimeScores / kBlockScores)},
      .softcap = static_cast<float>(params.softcap),
      .caps_or_biases = params.softcap != 0 || params.alibi_slopes.present(),
      .q_box_warps = has_groups ? 1 : kWarpgroupWarps,
      .mask_box = MaskBox::For(params)};
  if (partials.splits > 1) arguments.params.o = partials.o;
  cudaError_t error = arguments.cache.Encode(params, Config::kBlockKeys);
  if (error == cudaSuccess) error = EncodeMaskMap(params, arguments.mask_box, &arguments.mask_map);
  if (error == cudaSuccess) {
    error =
        EncodeTensorMap(params.q, {params.batch, params.q_rows, params.q_heads, params.head_dim},
                        {arguments.q_box_warps * kWarpRows}, &arguments.q_map);
  }
  if (Config::kStagesOutput && error == cudaSuccess) {
    error = EncodeTensorMap(
        arguments.params.o,
        {params.batch, params.q_rows, partials.splits * params.q_heads, params.v_head_dim},
        {kWarpRows}, &arguments.o_map);
  }
  if (error != cudaSuccess) return error;

  Grid grid = GridOf<Config>(reporters + resident + spare);
  grid.shared_percent = kAllSharedMemoryPercent;
  error = LaunchKernel<Prefill<Config>>(grid, launch, arguments);
  if (error != cudaSuccess || partials.splits == 1) return error;
  Launch next = launch;
  next.dependent = true;
  return LaunchSplitMerge(params, partials, next);
}

}  // namespace kernelwire::cuda::hopper
