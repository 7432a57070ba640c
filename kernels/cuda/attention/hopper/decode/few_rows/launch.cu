#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/cuda/attention/hopper/decode/few_rows/kernel.cuh"
#include "kernels/cuda/attention/hopper/decode/few_rows/launch.h"
#include "kernels/cuda/attention/hopper/decode/launch.h"

namespace kernelwire::cuda::hopper::few_rows {
namespace {

// So many thread blocks check the indices, on multiprocessors of their own.
constexpr int kCheckers = 4;
// Smaller blocks of keys need two thread blocks on a multiprocessor to keep the memory busy. That
// pays from kManyKeys on, of all KV heads together.
constexpr int kLeastBlockBytes = 4096;
constexpr int kManyKeys = 1 << 17;
// What two rounds of mailboxes can merge.
constexpr int kMostSplits = Mailbox::kAtOnce * Mailbox::kAtOnce;

int32_t OuterSize(const AttentionParams& params) {
  return params.page_table != nullptr ? params.pages : params.batch;
}

Cache CacheOf(const AttentionTensor& cache, int columns) {
  const auto vectors = [](int64_t elements) {
    return static_cast<uint32_t>(elements / kVectorElements);
  };
  return {static_cast<const char*>(cache.data), vectors(cache.outer_stride),
          vectors(cache.row_stride), vectors(cache.head_stride),
          static_cast<int32_t>(BytesOf(cache.type, columns))};
}

template <typename Config>
cudaError_t LaunchAs(Arguments& arguments, const Launch& launch) {
  const AttentionParams& params = arguments.params;
  const int64_t keys = int64_t{params.batch} * params.kv_heads * params.max_kv_len;
  const bool doubles_up = Config::kBlocksPerMultiprocessor > 1 &&
                          sizeof(typename Config::Block) < kLeastBlockBytes && keys >= kManyKeys;
  const int resident = launch.multiprocessors * (doubles_up ? 2 : 1);
  const int shares = std::bit_ceil<uint32_t>(
      CeilDiv(arguments.tile_rows * Config::kHeadDim / PartialChunk::kColumns, kWarpSize));
  constexpr int kMostShares =
      kDecodeMailboxBytes / sizeof(Mailbox) * kMostSplits / MailboxesFor(kMostSplits);
  const int workers = std::min(resident - kCheckers, kMostShares / shares);
  const int64_t key_blocks = int64_t{params.batch} * CeilDiv(params.max_kv_len, Config::kBlockKeys);
  const int splits = std::clamp<int64_t>(
      std::min<int64_t>(workers / params.kv_heads, key_blocks / kWarps), 1, kMostSplits);
  const int blocks = params.kv_heads * splits + kCheckers;
  arguments.splits = splits;
  arguments.head_warps = splits * kWarps;
  arguments.key_bits = std::countr_zero<uint32_t>(Config::kBlockKeys);
  arguments.share_bits = std::countr_zero<uint32_t>(shares);

  // Unless the call is mixed, a lone sequence is one tile, and no warp has a second segment.
  const bool has_one_tile = params.batch == 1 && params.least_queries == 0;
  const int first_rows = has_one_tile ? 0 : kWarps * arguments.tile_rows;
  Grid grid{dim3(blocks), kThreads, sizeof(typename Config::Shared)};
  grid.shared_bytes += first_rows * static_cast<int>(sizeof(typename Config::Row));
  // A lone sequence's projections leave room on each multiprocessor, and have this carve-out.
  const bool joins_gemv = has_one_tile && arguments.starts_early;
  if (blocks > launch.multiprocessors || joins_gemv) grid.shared_percent = kAllSharedMemoryPercent;
  return LaunchKernel<DecodeFewRows<Config>>(grid, launch, arguments);
}

template <DataType kCacheType>
cudaError_t LaunchFor(Arguments& arguments, const Launch& launch) {
  const int head_dim = std::max(arguments.params.head_dim, arguments.params.v_head_dim);
  if (head_dim > 128) return LaunchAs<Config<kCacheType, 256, kFragmentRows>>(arguments, launch);
  if (arguments.tile_rows > kFragmentRows) {
    return head_dim <= 64 ? LaunchAs<Config<kCacheType, 64, 2 * kFragmentRows>>(arguments, launch)
                          : LaunchAs<Config<kCacheType, 128, 2 * kFragmentRows>>(arguments, launch);
  }
  return head_dim <= 64 ? LaunchAs<Config<kCacheType, 64, kFragmentRows>>(arguments, launch)
                        : LaunchAs<Config<kCacheType, 128, kFragmentRows>>(arguments, launch);
}

}  // namespace

bool Takes(const AttentionParams& params, const SequenceCheck& check, int rows) {
  if (rows > FewRows(params) || check.batch == 0 || !UncheckedSequences::Reads(check)) return false;
  constexpr int kLeastBlockKeys = 16;
  // It counts a cache's vectors, and with room to spare a KV head's blocks, in 32 bits.
  const auto fits = [&](const AttentionTensor& cache) {
    const int64_t last_row =
        cache.Offset(OuterSize(params) - 1, params.kv_rows - 1, params.kv_heads - 1);
    return last_row / kVectorElements < std::numeric_limits<uint32_t>::max();
  };
  constexpr int64_t kMostKeys = 1 << 28;
  return fits(params.k) && fits(params.v) &&
         params.batch * (params.max_kv_len + int64_t{kLeastBlockKeys}) <= kMostKeys;
}

cudaError_t LaunchDecode(const DecodeArguments& common, int rows, void* mailboxes,
                         const Launch& launch) {
  const AttentionParams& params = common.params;
  Arguments arguments{common,
                      UncheckedSequences(common.check),
                      CacheOf(params.k, params.head_dim),
                      CacheOf(params.v, params.v_head_dim),
                      static_cast<uint32_t>(OuterSize(params)),
                      params.kv_heads};
  arguments.mailboxes = static_cast<Mailbox*>(mailboxes);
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
