#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/cuda/attention/hopper/decode/few_rows/kernel.cuh"
#include "kernels/cuda/attention/hopper/decode/few_rows/launch.h"

namespace kernelwire::cuda::hopper::few_rows {
namespace {

// So many thread blocks check the indices, on multiprocessors of their own.
constexpr int kCheckers = 4;
// Smaller blocks of keys need two thread blocks on a multiprocessor to keep the memory busy. That
// pays from kManyKeys on, of all KV heads together.
constexpr int kLeastBlockBytes = 4096;
constexpr int kManyKeys = 1 << 17;
// The trips to L2 of the thread block that merges a tile. With more, a second launch is faster.
constexpr int kMostMergeTrips = 4;

int32_t OuterSize(const AttentionParams& params) {
  return params.page_table != nullptr ? params.pages : params.batch;
}

int64_t Units(const AttentionTensor& cache, int64_t elements) {
  return BytesOf(cache.type, elements) / kUnitBytes;
}

Cache CacheOf(const AttentionTensor& cache, int columns) {
  const auto units = [&](int64_t elements) {
    return static_cast<uint32_t>(Units(cache, elements));
  };
  return {static_cast<const uint4*>(cache.data), units(cache.outer_stride), units(cache.row_stride),
          units(cache.head_stride), static_cast<int32_t>(units(columns))};
}

int SplitsOf(const AttentionParams& params, int block_keys, int resident) {
  const int64_t blocks = int64_t{params.batch} * CeilDiv(params.max_kv_len, block_keys);
  const int room = (resident - kCheckers) / params.kv_heads;
  return std::max<int>(std::min<int64_t>(room, blocks / kWarps), 1);
}

template <typename Config>
cudaError_t LaunchAs(Arguments& arguments, const Launch& launch) {
  const AttentionParams& params = arguments.params;
  const int64_t keys = int64_t{params.batch} * params.kv_heads * params.max_kv_len;
  const bool doubles_up = sizeof(typename Config::Block) < kLeastBlockBytes && keys >= kManyKeys;
  const int resident = launch.multiprocessors * (doubles_up ? 2 : 1);
  const int splits = SplitsOf(params, Config::kBlockKeys, resident);
  const int blocks = params.kv_heads * splits + kCheckers;
  const int chunks = arguments.tile_rows * Config::kHeadDim / PartialChunk::kColumns;
  arguments.splits = splits;
  arguments.head_warps = splits * kWarps;
  arguments.key_bits = std::countr_zero<uint32_t>(Config::kBlockKeys);
  arguments.chunk_bits = std::bit_width<uint32_t>(std::max(chunks, kWarpSize) - 1);

  // A lone sequence is one tile, so no warp has a second segment.
  const int first_rows = params.batch == 1 ? 0 : kWarps * arguments.tile_rows;
  Grid grid{dim3(blocks), kThreads, sizeof(typename Config::Shared)};
  grid.shared_bytes += first_rows * static_cast<int>(sizeof(typename Config::Row));
  if (blocks > launch.multiprocessors) grid.shared_percent = kAllSharedMemoryPercent;
  return LaunchKernel<DecodeFewRows<Config>>(grid, launch, arguments);
}

template <DataType kCacheType>
cudaError_t LaunchFor(Arguments& arguments, const Launch& launch) {
  const int head_dim = std::max(arguments.params.head_dim, arguments.params.v_head_dim);
  if (head_dim <= 64) return LaunchAs<Config<kCacheType, 64>>(arguments, launch);
  return head_dim <= 128 ? LaunchAs<Config<kCacheType, 128>>(arguments, launch)
                         : LaunchAs<Config<kCacheType, 256>>(arguments, launch);
}

}  // namespace

bool Takes(const AttentionParams& params, const SequenceCheck& check, int rows,
           int multiprocessors) {
  if (rows > kRows || !Lengths::CanRead(check)) return false;
  // In a mixed call every sequence may have several tiles, each of which would read the keys anew.
  if (params.least_queries != 0) return false;
  constexpr int kLeastBlockKeys = 16;
  const int tile_splits = SplitsOf(params, kLeastBlockKeys, multiprocessors) / params.batch;
  const int thread_chunks = CeilDiv(rows * params.v_head_dim / PartialChunk::kColumns, kThreads);
  if (CeilDiv(tile_splits, kSplitsInFlight) * thread_chunks > kMostMergeTrips) return false;
  // It counts a cache's units, and with room to spare a KV head's blocks, in 32 bits.
  const auto fits = [&](const AttentionTensor& cache) {
    const int64_t last_row =
        cache.Offset(OuterSize(params) - 1, params.kv_rows - 1, params.kv_heads - 1);
    return Units(cache, last_row) < std::numeric_limits<uint32_t>::max();
  };
  constexpr int64_t kMostKeys = 1 << 28;
  return fits(params.k) && fits(params.v) &&
         params.batch * (params.max_kv_len + int64_t{kLeastBlockKeys}) <= kMostKeys;
}

cudaError_t LaunchDecode(const DecodeArguments& common, int rows, const Launch& launch) {
  const AttentionParams& params = common.params;
  Arguments arguments{common,
                      Lengths(common.check),
                      CacheOf(params.k, params.head_dim),
                      CacheOf(params.v, params.v_head_dim),
                      static_cast<uint32_t>(OuterSize(params)),
                      params.kv_heads};
  arguments.pass_rows = arguments.tile_rows = rows;
  arguments.prefetched_blocks = common.starts_early ? 2 : 1;
  switch (params.k.type) {
    case DataType::kFloat16:
      return LaunchFor<DataType::kFloat16>(arguments, launch);
    case DataType::kBFloat16:
      return LaunchFor<DataType::kBFloat16>(arguments, launch);
    case DataType::kFp8E4M3:
      return LaunchFor<DataType::kFp8E4M3>(arguments, launch);
    default:
      return LaunchFor<DataType::kFp8E5M2>(arguments, launch);
  }
}

}  // namespace kernelwire::cuda::hopper::few_rows
