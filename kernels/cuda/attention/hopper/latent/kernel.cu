// The latent attention kernel, and the one after it that merges its splits.

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // For blocks of 48 keys.

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/cuda/attention/hopper/latent/accumulator.cuh"
#include "kernels/cuda/attention/hopper/latent/latent.h"
#include "kernels/cuda/attention/hopper/latent/loader.cuh"
#include "kernels/cuda/attention/hopper/latent/output.cuh"
#include "kernels/cuda/attention/hopper/latent/plan.cuh"
#include "kernels/cuda/attention/hopper/latent/scorer.cuh"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper {
namespace latent {
namespace {

// Together, every register of an SM.
constexpr int kAccumulatorRegisters = 160;
constexpr int kScorerRegisters = 152;
constexpr int kLoaderRegisters = 40;
static_assert(sizeof(Shared) <= kMaxSharedBytes);

// The general variant adds softcap, ALiBi and masks. FP8 caches have no other.
template <DataType kType, bool kFp8Cache, bool kGeneral>
__global__ void __launch_bounds__(kThreads, 1) Attend(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) shared.Init();
  AwaitEarlierKernels();
  MakeWorkList(arguments, shared);
  if (threadIdx.x == 0) {
    __threadfence();  // The merge reads the list before it waits for this kernel.
    AdmitNextKernel();
  }

  const Split split(arguments, shared.list);
  const int warpgroup = Uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup < kAccumulators) {
    cutlass::arch::warpgroup_reg_alloc<kAccumulatorRegisters>();
    OutputAccumulator<kType> accumulator(arguments, shared, warpgroup);
    split.ForEachSegment([&](const Segment& segment) { accumulator.Attend(segment); });
  } else if (warpgroup == kAccumulators) {
    cutlass::arch::warpgroup_reg_alloc<kScorerRegisters>();
    Scorer<kType, kFp8Cache, kGeneral> scorer(arguments, shared);
    split.ForEachSegment([&](const Segment& segment) { scorer.Attend(segment); });
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
    Loader<kType, kFp8Cache> loader(arguments, shared);
    split.ForEachSegment([&](const Segment& segment) { loader.Load(segment); });
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
}

// Has the same grid.
template <DataType kType>
__global__ void __launch_bounds__(kThreads) Merge(const __grid_constant__ Arguments arguments) {
  AdmitNextKernel();
  CheckPages(arguments.check);
  const WorkList list{arguments.items, *arguments.split_size};
  const Split split(arguments, list);
  // Only a split's first and last items can reach beyond it.
  const int last = min(split.Find(split.end() - 1), arguments.item_count - 1);
#pragma unroll 1
  for (int index = split.Find(split.begin()); index <= last; index = max(index + 1, last)) {
    if (const Segment segment = split.SegmentOf(index); segment.blocks > 0 && !segment.is_whole()) {
      MergeShare<kType>(arguments, segment.item, split.size());
    }
  }
  AwaitEarlierKernels();
}

// As many tiles as every sequence is sure to fill, up to where keys are no longer the bottleneck.
int TilesPerItem(const AttentionParams& params) {
  const int tiles =
      CeilDiv(params.q_heads * (params.ragged_q ? 1 : params.q_rows), kLatentTileRows);
  int divisor = 4;
  while (tiles % divisor != 0) --divisor;
  return divisor;
}

template <DataType kType>
cudaError_t LaunchAttend(const Grid& grid, const Launch& launch, const Arguments& arguments) {
  if (arguments.params.k.type != kType) {
    return LaunchKernel<Attend<kType, true, true>>(grid, launch, arguments);
  }
  return AltersScores(arguments.params)
             ? LaunchKernel<Attend<kType, false, true>>(grid, launch, arguments)
             : LaunchKernel<Attend<kType, false, false>>(grid, launch, arguments);
}

template <DataType kType>
cudaError_t LaunchBoth(const AttentionParams& params, const SequenceCheck& check,
                       std::byte* scratch, Launch launch) {
  const int tiles = TilesPerItem(params);
  const int item_rows = tiles * kLatentTileRows;
  const int item_count = ItemCount(params, item_rows);
  const int mean_queries = params.ragged_q ? params.q_rows / params.batch : params.q_rows;
  auto* const partials = reinterpret_cast<PartialTile*>(scratch);
  auto* const items = reinterpret_cast<WorkItem*>(partials + 2 * launch.multiprocessors);
  const Arguments arguments{
      .params = params,
      .check = check,
      .heads = Extent(params.q_heads),
      .page_size = Extent(params.kv_rows),
      // Keys that only one item reads should not push anything else out of L2.
      .cache_hint = mean_queries * params.q_heads <= item_rows ? CacheHint::EVICT_FIRST
                                                               : CacheHint::EVICT_NORMAL,
      .item_count = item_count,
      .split_size = reinterpret_cast<int32_t*>(items + item_count),
      .items = items,
      .partials = partials};

  Grid grid{.blocks = dim3(tiles, launch.multiprocessors / tiles),
            .threads = kThreads,
            .shared_bytes = sizeof(Shared),
            .shared_percent = kAllSharedMemoryPercent};
  const cudaError_t error = LaunchAttend<kType>(grid, launch, arguments);
  if (error != cudaSuccess) return error;
  grid.shared_bytes = 0;
  launch.dependent = true;
  return LaunchKernel<Merge<kType>>(grid, launch, arguments);
}

}  // namespace
}  // namespace latent

int64_t LatentScratchBytes(int64_t tiles, int multiprocessors) {
  return 2 * multiprocessors * sizeof(latent::PartialTile) + tiles * sizeof(latent::WorkItem) +
         sizeof(int32_t);
}

cudaError_t LaunchLatent(const AttentionParams& params, const SequenceCheck& check,
                         std::byte* scratch, const Launch& launch) {
  return params.q.type == DataType::kFloat16
             ? latent::LaunchBoth<DataType::kFloat16>(params, check, scratch, launch)
             : latent::LaunchBoth<DataType::kBFloat16>(params, check, scratch, launch);
}

}  // namespace kernelwire::cuda::hopper
