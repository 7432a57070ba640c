#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/common/attention/rules.h"
#include "kernels/common/indexing/extent.h"
#include "kernels/cuda/attention/hopper/prefill/cache_pass.h"
#include "kernels/cuda/attention/hopper/prefill/sequence_walk.cuh"
#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/hopper/widen_pair.cuh"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kWarps = 8;
constexpr int kBlocksPerSm = 4;
constexpr int kUnitColumns = 8;
constexpr int kLoadsInFlight = 4;
// Every tiling's blocks of keys divide this.
constexpr int kMostBlockKeys = 128;

// The keys or the values.
struct Side {
  AttentionTensor from;
  uint4* to;
  Extent head_units;
};

struct GatherArguments {
  AttentionParams params;
  UncheckedSequences unchecked;
  Side sides[2];
  Extent kv_heads;
  Extent page_size;
  int32_t chunk_bits;  // Log2 of the keys that a warp takes at a time.
  CacheScratch scratch;
  bool after_mask_pass;
};

// The prefill kernel loads whole blocks, from the first that a window shows.
__device__ KeyRange GatheredKeys(const AttentionParams& params, const Sequence& sequence) {
  if (sequence.q_len < max(params.least_queries, 1)) return {};
  return {VisibleKeys(params, sequence, 0).begin & -kMostBlockKeys, sequence.kv_len};
}

template <DataType kFrom, DataType kTo, typename Unit>
__device__ uint4 Widen(Unit unit) {
  if constexpr (kFrom == kTo) {
    return unit;
  } else {
    const auto [x, y] = unit;
    return {WidenPair<kFrom, kTo, 0>(x), WidenPair<kFrom, kTo, 2>(x), WidenPair<kFrom, kTo, 0>(y),
            WidenPair<kFrom, kTo, 2>(y)};
  }
}

// Copies some keys of a sequence to `row` and on. Called by a whole warp.
template <DataType kFrom, DataType kTo>
__device__ void CopyChunk(const GatherArguments& arguments, int32_t batch, int32_t kv_begin,
                          KeyRange keys, int64_t row) {
  using Unit = std::conditional_t<kFrom == kTo, uint4, uint2>;
  constexpr int64_t kBadPage = INT64_MIN;
  const AttentionParams& params = arguments.params;
  const Side& side = arguments.sides[blockIdx.y];
  const auto row_units = static_cast<int>(params.kv_heads * side.head_units.size());
  const int units = (keys.end - keys.begin) * row_units;
  for (int first = Lane(); first < units; first += kLoadsInFlight * kWarpSize) {
    int64_t offsets[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      uint32_t key = min(first + i * kWarpSize, units - 1);
      const uint32_t unit = side.head_units.Take(key);
      const uint32_t head = arguments.kv_heads.Take(key);
      key += keys.begin;
      int32_t outer = batch;
      if (params.page_table != nullptr) {
        uint32_t entry = key;
        key = arguments.page_size.Take(entry);
        outer = params.page_table[int64_t{batch} * params.max_pages + entry];
      }
      const bool exists = params.page_table == nullptr || (outer >= 0 && outer < params.pages);
      offsets[i] = exists ? (side.from.Offset(outer, kv_begin + key, head) >> 3) + unit : kBadPage;
    }
    Unit loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (offsets[i] != kBadPage) loaded[i] = static_cast<const Unit*>(side.from.data)[offsets[i]];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kWarpSize < units)
        side.to[row * row_units + first + i * kWarpSize] = Widen<kFrom, kTo>(loaded[i]);
    }
  }
}

// The sequences are laid end to end in chunks of keys, which the warps take in rotation.
template <DataType kFrom, DataType kTo>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerSm)
    GatherCache(const __grid_constant__ GatherArguments arguments) {
  const AttentionParams& params = arguments.params;
  const int bits = arguments.chunk_bits;
  if (!arguments.after_mask_pass) AwaitEarlierKernels();
  AdmitNextKernel();

  // Each sequence has a chunk, whose warp describes it to the prefill kernel.
  const auto chunks_of = [&](const Sequence& sequence) {
    const KeyRange keys = GatheredKeys(params, sequence);
    return (max(keys.end - keys.begin - 1, 0) >> bits) + 1;
  };
  SequenceWalk walk(params, arguments.unchecked);
  for (int32_t chunk = blockIdx.x * kWarps + Warp();; chunk += gridDim.x * kWarps) {
    const auto [batch, index] = walk.Find(chunk, chunks_of);
    if (batch < 0) break;
    Sequence sequence = walk.At(batch);
    KeyRange keys = GatheredKeys(params, sequence);
    // The loader takes a sequence with as many keys as the tensor has rows to end with the tensor.
    const int32_t kv_begin = ((chunk - index) << bits) - keys.begin;
    const bool fits = max(kv_begin, 0) + keys.end < arguments.scratch.rows;
    keys.begin += index << bits;
    keys.end = min(keys.end, keys.begin + (1 << bits));
    if (fits) CopyChunk<kFrom, kTo>(arguments, batch, sequence.kv_begin, keys, chunk << bits);
    if (index == 0 && blockIdx.y == 0 && Lane() == 0) {
      Sequence skipped = sequence;
      skipped.q_len = -1;
      arguments.scratch.sequences[params.batch + batch] = fits ? skipped : sequence;
      sequence.kv_begin = kv_begin;
      arguments.scratch.sequences[batch] = fits ? sequence : skipped;
    }
  }
  AwaitEarlierKernels();  // So that the prefill kernel's wait covers the mask pass too.
}

template <DataType kTo>
cudaError_t LaunchGather(const GatherArguments& arguments, const Grid& grid, const Launch& launch) {
  switch (arguments.params.k.type) {
    case DataType::kFp8E4M3:
      return LaunchKernel<GatherCache<DataType::kFp8E4M3, kTo>>(grid, launch, arguments);
    case DataType::kFp8E5M2:
      return LaunchKernel<GatherCache<DataType::kFp8E5M2, kTo>>(grid, launch, arguments);
    default:
      return LaunchKernel<GatherCache<kTo, kTo>>(grid, launch, arguments);
  }
}

}  // namespace

cudaError_t RunCachePass(const CacheScratch& scratch, const UncheckedSequences& unchecked,
                         bool after_mask_pass, AttentionParams& params, Launch& launch) {
  const int row_units = params.kv_heads * params.head_dim / kUnitColumns;
  const int chunk_keys =
      std::clamp(kLoadsInFlight * kWarpSize / std::max(row_units, 1), 1, kGatherPaddingRows);
  auto* const keys = static_cast<uint4*>(scratch.data);
  auto* const values = keys + int64_t{scratch.rows} * row_units;
  const GatherArguments arguments{
      .params = params,
      .unchecked = unchecked,
      .sides = {{params.k, keys, Extent(params.head_dim / kUnitColumns)},
                {params.v, values, Extent(params.v_head_dim / kUnitColumns)}},
      .kv_heads = Extent(params.kv_heads),
      .page_size = Extent(params.kv_rows),
      .chunk_bits = std::bit_width<uint32_t>(chunk_keys) - 1,
      .scratch = scratch,
      .after_mask_pass = after_mask_pass};
  const int blocks = std::min(CeilDiv(scratch.rows, kWarps << arguments.chunk_bits),
                              launch.multiprocessors * kBlocksPerSm / 2);
  const Grid grid{.blocks = dim3(blocks, 2),
                  .threads = kWarps * kWarpSize,
                  .shared_percent = kAllSharedMemoryPercent};
  const cudaError_t error = params.q.type == DataType::kFloat16
                                ? LaunchGather<DataType::kFloat16>(arguments, grid, launch)
                                : LaunchGather<DataType::kBFloat16>(arguments, grid, launch);

  const auto ragged = [&](void* data, int64_t columns) -> AttentionTensor {
    return {.data = data,
            .type = params.q.type,
            .row_stride = params.kv_heads * columns,
            .head_stride = columns,
            .last_stride = 1};
  };
  params.k = ragged(keys, params.head_dim);
  params.v = ragged(values, params.v_head_dim);
  params.kv_rows = scratch.rows;
  params.page_table = nullptr;
  params.sequences = scratch.sequences;
  launch.dependent = true;
  return error;
}

}  // namespace kernelwire::cuda::hopper
