#pragma once

// The decode kernel for any number of query rows. One warp schedules, two keep the rings of keys
// and values full, and one checks the call's indices, while the consumer warps take each block from
// scores to output. docs/attention-kernels.md explains it.

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/cuda/attention/hopper/block_ring.cuh"
#include "kernels/cuda/attention/hopper/decode/checker.cuh"
#include "kernels/cuda/attention/hopper/decode/config.cuh"
#include "kernels/cuda/attention/hopper/decode/consumer.cuh"
#include "kernels/cuda/attention/hopper/decode/row_gatherer.cuh"
#include "kernels/cuda/attention/hopper/decode/split_kv.cuh"
#include "kernels/cuda/attention/hopper/decode/widen.cuh"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper {

// Blocks of keys that each thread block prefetches into L2 while the previous kernel drains.
inline constexpr int kEarlyBlocks = 3;

// Each key is read once, so it should not push anything else out of L2.
template <typename Config>
using DecodeLoader = BlockLoader<typename Config::Ring, CacheHint::EVICT_FIRST>;

// Prefetches what `lane`'s segment starts with.
template <typename Config>
CUTE_DEVICE void PrefetchEarly(const DecodeArguments& arguments, typename Config::Shared& shared,
                               const Segment& segment, int lane, int& blocks) {
  KeyBlocks& key_blocks = shared.segments.slots[0].key_blocks;
  if (Lane() == lane) key_blocks = segment.key_blocks;
  __syncwarp();
#pragma unroll 1
  for (int job = kKeys; job <= kValues; ++job) {
    const CacheMaps& maps = arguments.cache;
    DecodeLoader<Config>(arguments.params, job == kKeys ? maps.k : maps.v, maps.box_rows,
                         shared.rings[job])
        .Prefetch(job == kKeys ? arguments.params.k : arguments.params.v, key_blocks, blocks);
  }
  blocks -= key_blocks.blocks;
  __syncwarp();
}

// Prefetches this split's first blocks if the sequences are as even as the host supposes. That
// starts the memory a microsecond before the scheduler could. A lane takes one box.
template <typename Config>
CUTE_DEVICE void PrefetchEvenSplit(const DecodeArguments& arguments) {
  const int block = Lane() / 2;
  if (block >= arguments.even.prefetched_blocks || blockIdx.z != 0) return;
  int batch, in_sequence;
  arguments.even.sequence_blocks(batch, in_sequence, Split() * arguments.even.size + block);
  Config::Ring::Tile::Prefetch(
      Lane() % 2 == kKeys ? arguments.cache.k : arguments.cache.v,
      {arguments.even.first_key + in_sequence * Config::kBlockKeys, KvHead(), batch});
}

template <typename Config>
CUTE_DEVICE void ScheduleSegments(const DecodeArguments& arguments,
                                  typename Config::Shared& shared) {
  Segment* const unmerged = arguments.unmerged + BlockInGrid() * kSharedTilesPerSplit;
  SegmentQueue::Cursor at;
  int early_blocks = kEarlyBlocks;
  // An early round shares the real one's code, and so also brings that into the caches.
#pragma unroll 1
  for (bool is_early = arguments.starts_early && !arguments.gathers_rows;; is_early = false) {
    if (!is_early) {
      arguments.AwaitInputs();
      if (arguments.unmerged != nullptr && Lane() < kSharedTilesPerSplit) unmerged[Lane()].rows = 0;
      __syncwarp();
    }
    SplitKv(arguments).ForEachSegment([&](const Segment& segment, int lane) {
      if (is_early) [[unlikely]] {
        PrefetchEarly<Config>(arguments, shared, segment, lane, early_blocks);
        return early_blocks > 0;
      }
      shared.segments.Push(at, segment, Lane() == lane);
      if (arguments.unmerged != nullptr && Lane() == lane && segment.splits > 1) {
        unmerged[segment.first_split == Split() ? 1 : 0] = segment;
      }
      return true;
    });
    if (!is_early) break;
  }
  shared.segments.Push(at, {}, Lane() == 0);
}

template <typename Config>
CUTE_DEVICE void LoadBlocks(const DecodeArguments& arguments, typename Config::Shared& shared,
                            int job) {
  const AttentionParams& params = arguments.params;
  const AttentionTensor& cache = job == kKeys ? params.k : params.v;
  if (arguments.gathers_rows) [[unlikely]] {
    RowGatherer<Config> gatherer(
        arguments, cache, job == kKeys ? params.head_dim : params.v_head_dim, shared.rings[job]);
    shared.segments.ForEach([&](const Segment& segment) { gatherer.Load(segment.key_blocks); });
    AdmitNextKernel();
    asm volatile("cp.async.wait_all;" ::: "memory");
    return;
  }
  DecodeLoader<Config> loader(params, job == kKeys ? arguments.cache.k : arguments.cache.v,
                              arguments.cache.box_rows, shared.rings[job]);
  shared.segments.ForEach([&](const Segment& segment) {
    const KeyBlocks key_blocks = segment.key_blocks;
    if (!Config::kFp8 && job == kValues) return loader.LoadValues(key_blocks);
    loader.Load(cache, key_blocks);
  });
  AdmitNextKernel();
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    Decode(const __grid_constant__ DecodeArguments arguments) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Config::Shared*>(memory);
  const int warp = Uniform(OpaqueThread() / kWarpSize);
  const int job = warp - Config::kFirstProducerWarp;
  // All that use the rings wait until their barriers are set up. The scheduler does not have to.
  const auto meet = [] { cutlass::arch::NamedBarrier::sync(Config::kThreads, 0); };
  const auto pass = [] { cutlass::arch::NamedBarrier::arrive(Config::kThreads, 0); };

  if (warp >= Config::kConsumerWarps) [[likely]] {
    cutlass::arch::warpgroup_reg_dealloc<Config::kOtherRegisters>();
    if (job == kSchedule) [[likely]] {
      if (Lane() == 0) shared.segments.pipeline.Init(Config::kFirstProducerWarp + kRings);
      __syncwarp();
      pass();
      ScheduleSegments<Config>(arguments, shared);
    } else if (job == kCheck) {
      pass();
      PrefetchEvenSplit<Config>(arguments);
      RunChecker(arguments, BlockInGrid(), gridDim.x * gridDim.y * gridDim.z);
    } else if (job >= 0) {
      if (Lane() == 0) {
        const CacheMaps& maps = arguments.cache;
        if (!arguments.gathers_rows)
          cute::prefetch_tma_descriptor(job == kKeys ? &maps.k : &maps.v);
        shared.rings[job].Init(Config::kConsumerWarps);
        if constexpr (Config::kFp8) {
          shared.widened[job].Init(Config::kConsumerWarps, kWarpgroupWarps);
        }
        cutlass::arch::fence_barrier_init();
      }
      __syncwarp();
      meet();
      arguments.AwaitInputs();
      LoadBlocks<Config>(arguments, shared, job);
    } else if constexpr (Config::kFp8) {
      meet();
      WidenBlocks<Config>(shared);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    DecodeConsumer<Config> consumer(arguments, shared);
    meet();
    arguments.AwaitInputs();
    shared.segments.ForEach([&](const Segment& segment) { consumer.Attend(segment); });
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
}

}  // namespace kernelwire::cuda::hopper
