#pragma once

// The decode kernel. It is bound by memory, so one warpgroup takes every block from scores to
// output, while two warps keep TMA busy. With an FP8 cache, two more warpgroups widen the blocks in
// between. docs/attention-kernels.md explains it.

#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>

#include "kernels/cuda/attention/hopper/block_ring.cuh"
#include "kernels/cuda/attention/hopper/decode/config.cuh"
#include "kernels/cuda/attention/hopper/decode/consumer.cuh"
#include "kernels/cuda/attention/hopper/decode/launch.h"
#include "kernels/cuda/attention/hopper/decode/row_gatherer.cuh"
#include "kernels/cuda/attention/hopper/decode/split_kv.cuh"
#include "kernels/cuda/attention/hopper/decode/widen.cuh"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper {

// Blocks of keys that each thread block prefetches into L2 while the previous kernel drains.
inline constexpr int kEarlyBlocks = 3;

template <typename Config>
CUTE_DEVICE void WidenBlocks(DataType type, const SplitKv<Config::kBlockKeys>& splits,
                             typename Config::StoredRing& stored, typename Config::WideRing& wide) {
  typename Config::StoredRing::Cursor from_at;
  typename Config::WideRing::Cursor to_at;
  splits.ForEachSegment([&](const Segment& segment) {
    for (int block = 0; block < segment.key_blocks.blocks; ++block, to_at.Advance()) {
      const int rows =
          segment.key_blocks.kv_len - segment.key_blocks.first_key - block * Config::kBlockKeys;
      auto& from = stored.Wait(from_at);
      uint64_t* full = wide.pipeline.Acquire(to_at);
      if (type == DataType::kFp8E4M3) {
        WidenTile<DataType::kFp8E4M3, Config::kType>(from, rows, wide.tiles[to_at.stage]);
      } else {
        WidenTile<DataType::kFp8E5M2, Config::kType>(from, rows, wide.tiles[to_at.stage]);
      }
      __syncwarp();
      if (Lane() == 0) Barrier::arrive(full);
      stored.pipeline.Release(from_at);
    }
  });
}

// Bad lengths were clamped and bad pages read as zeros, so they only have to be reported. The
// thread blocks that split a sequence also split the checking of its pages.
CUTE_DEVICE void ReportFaults(const SequenceCheck& check, const Segment& segment) {
  check.DescribePadded(segment.key_blocks.batch);
  const int reader = (Split() - segment.FirstSplit()) * gridDim.x + KvHead();
  const int readers = (segment.LastSplit() - segment.FirstSplit() + 1) * gridDim.x;
  check.CheckPages(segment.key_blocks.batch, segment.key_blocks.kv_len, reader * 32 + Lane(),
                   readers * 32);
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kSharesMultiprocessor ? 2 : 1)
    Decode(const __grid_constant__ typename Config::Arguments arguments) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Config::Shared*>(memory);
  const int warp = Uniform(threadIdx.x / 32);
  const int job = warp - Config::kFirstLoaderWarp;  // In the last warpgroup.
  const bool loads = job == kKeys || job == kValues;
  const CUtensorMap& map = job == kKeys ? arguments.cache.k : arguments.cache.v;
  if (loads && Lane() == 0) {
    cute::prefetch_tma_descriptor(&map);
    shared.stored[job].Init(kWarpgroupWarps);
    if constexpr (Config::kFp8Cache) shared.widened[job].Init(kWarpgroupWarps, kWarpgroupWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();

  const SplitKv<Config::kBlockKeys> splits(arguments.params, arguments.check);
  if (warp < kWarpgroupWarps) {
    if constexpr (Config::kMovesRegisters) {
      cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    }
    DecodeConsumer<Config> consumer(arguments, shared);
    AwaitEarlierKernels();
    return splits.ForEachSegment([&](const Segment& segment) { consumer.Attend(segment); });
  }
  if constexpr (Config::kMovesRegisters) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kOtherRegisters>();
  }
  if constexpr (Config::kFp8Cache) {
    if (job < 0) {
      AwaitEarlierKernels();
      const int ring = warp / kWarpgroupWarps - 1;
      return WidenBlocks<Config>(arguments.params.k.type, splits, shared.stored[ring],
                                 shared.widened[ring]);
    }
  }
  const AttentionParams& params = arguments.params;
  const AttentionTensor& cache = job == kKeys ? params.k : params.v;
  if (loads && Config::kGeneral && arguments.gathers_rows) {
    RowGatherer gatherer(params, cache, job == kKeys ? params.head_dim : params.v_head_dim,
                         shared.stored[job]);
    AwaitEarlierKernels();
    splits.ForEachSegment([&](const Segment& segment) { gatherer.Load(segment.key_blocks); });
    AdmitNextKernel();
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else if (loads) {
    // Each key is read once, so it should not push anything else out of L2.
    BlockLoader<typename Config::StoredRing, CacheHint::EVICT_FIRST> loader(
        params, map, arguments.cache.box_rows, shared.stored[job]);
    if (arguments.dependent) {
      int blocks = kEarlyBlocks;
      // The previous kernel may not have written the lengths and pages yet. Any values are safe
      // here, and wrong ones only waste the prefetch.
      splits.ForEachSegment([&](const Segment& segment) {
        loader.Prefetch(cache, segment.key_blocks, blocks);
        blocks -= segment.key_blocks.blocks;
      });
    }
    AwaitEarlierKernels();
    splits.ForEachSegment([&](const Segment& segment) {
      if (job == kValues && !Config::kFp8Cache) return loader.LoadValues(segment.key_blocks);
      loader.Load(cache, segment.key_blocks);
    });
    AdmitNextKernel();
  } else if (job == kFaults) {
    AwaitEarlierKernels();
    splits.ForEachSegment([&](const Segment& segment) { ReportFaults(arguments.check, segment); });
  }
}

inline bool GathersRows(const AttentionParams& params) {
  return params.page_table != nullptr && params.kv_rows % kPageSizeMultiple != 0;
}

template <DataType kType, int kHeadDim, bool kFp8Cache, bool kGeneral>
cudaError_t LaunchDecodeOf(const AttentionParams& params, const SequenceCheck& check,
                           float* scratch, const Launch& launch) {
  using Config = DecodeConfig<kType, kHeadDim, kFp8Cache, kGeneral>;
  typename Config::Arguments arguments{.params = params,
                                       .check = check,
                                       .group = params.q_heads / params.kv_heads,
                                       .scratch = scratch,
                                       .counters = launch.counters,
                                       .dependent = launch.dependent,
                                       .gathers_rows = GathersRows(params)};
  const cudaError_t error = arguments.cache.Encode(params, Config::kBlockKeys);
  if (error != cudaSuccess) return error;

  const int blocks = params.batch * CeilDiv(std::max(params.max_kv_len, 1), Config::kBlockKeys);
  const int tiles = CeilDiv(params.q_rows * arguments.group.divisor, kDecodeTileRows);
  const int splits = std::clamp(launch.multiprocessors / params.kv_heads / tiles, 1, blocks);
  return LaunchKernel<Decode<Config>>(GridOf<Config>(dim3(params.kv_heads, splits, tiles)), launch,
                                      arguments);
}

template <DataType kType, bool kGeneral>
auto* ChooseLauncher(const AttentionParams& params) {
  if (IsOcpFp8(params.k.type)) return LaunchDecodeOf<kType, kMaxFp8CacheHeadDim, true, kGeneral>;
  const int head_dim = std::max(params.head_dim, params.v_head_dim);
  if (head_dim <= 64) return LaunchDecodeOf<kType, 64, false, kGeneral>;
  return head_dim <= 128 ? LaunchDecodeOf<kType, 128, false, kGeneral>
                         : LaunchDecodeOf<kType, 256, false, kGeneral>;
}

template <bool kGeneral>
cudaError_t LaunchDecodeVariant(const AttentionParams& params, const SequenceCheck& check,
                                float* scratch, const Launch& launch) {
  auto* const launcher = params.q.type == DataType::kFloat16
                             ? ChooseLauncher<DataType::kFloat16, kGeneral>(params)
                             : ChooseLauncher<DataType::kBFloat16, kGeneral>(params);
  return launcher(params, check, scratch, launch);
}

extern template cudaError_t LaunchDecodeVariant<true>(const AttentionParams&, const SequenceCheck&,
                                                      float*, const Launch&);

}  // namespace kernelwire::cuda::hopper
