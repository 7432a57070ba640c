#include <algorithm>
#include <bit>

#include "kernels/cuda/attention/hopper/decode/few_rows/launch.h"
#include "kernels/cuda/attention/hopper/decode/kernel.cuh"
#include "kernels/cuda/attention/hopper/decode/launch.h"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kMaxTileRows = 2 * kWarpgroupRows;

bool HasWholeUnits(const AttentionTensor& cache, int64_t columns) {
  const int64_t elements = columns | cache.outer_stride | cache.row_stride | cache.head_stride;
  return (reinterpret_cast<uintptr_t>(cache.data) | BytesOf(cache.type, elements)) % kUnitBytes ==
         0;
}

int64_t UnmergedBytes(int multiprocessors) {
  return RoundUp<int64_t>(multiprocessors * kSharedTilesPerSplit * sizeof(Segment), 256);
}

EvenSplits EvenSplitsOf(const AttentionParams& params, const SequenceCheck& check, int block_keys,
                        int splits) {
  if (check.kv_lens.present() || check.k.present() || check.q_offset.present() ||
      params.page_table != nullptr || params.least_queries != 0) {
    return {};
  }
  const int queries = params.ragged_q ? CeilDiv(params.q_rows, params.batch) : params.q_rows;
  const Sequence sequence{.kv_len = params.max_kv_len,
                          .q_position = check.top_left ? 0 : params.max_kv_len - queries};
  const KeyRange keys = VisibleKeys(params, sequence, 0, queries - 1);
  const int blocks = CeilDiv(keys.end - keys.begin, block_keys);
  const int size = CeilDiv(params.batch * blocks, splits);
  return {keys.begin, std::max(blocks, 1), size, std::min<int>(size, kEarlyBlocks)};
}

// Fills in the arguments that depend on the tiles and the grid.
template <typename Config>
cudaError_t LaunchAs(DecodeArguments& arguments, Segment* unmerged, Launch launch) {
  const AttentionParams& params = arguments.params;
  const int block_keys = Config::kBlockKeys;
  const int most_rows = params.q_rows * arguments.group.divisor;
  const int tile_rows = std::min(most_rows, Config::kTileRows);
  const int resident = launch.multiprocessors;

  // In an uneven batch, most thread blocks of further tiles might have nothing to do.
  const bool is_uneven = params.ragged_q && params.batch > 1;
  const int tiles = is_uneven ? 1 : std::min(CeilDiv(most_rows, tile_rows), resident);
  const int64_t blocks = int64_t{params.batch} * CeilDiv(params.max_kv_len, block_keys);
  const int splits =
      std::max<int>(std::min<int64_t>(resident / params.kv_heads / tiles, blocks), 1);
  const dim3 grid(params.kv_heads, splits, tiles);

  const bool paged = params.page_table != nullptr;
  arguments.key_bits = std::countr_zero<uint32_t>(block_keys);
  arguments.pass_rows = tiles * tile_rows;
  arguments.splits = splits;
  arguments.tile_rows = tile_rows;
  if (splits > 1) arguments.unmerged = unmerged;
  arguments.gathers_rows =
      arguments.copies_halves || (paged && params.kv_rows % kPageSizeMultiple != 0);
  cudaError_t error = cudaSuccess;
  if (!arguments.gathers_rows) {
    error = arguments.cache.Encode(params, block_keys);
    if (paged) arguments.key_mask &= -arguments.cache.box_rows;

    arguments.even = EvenSplitsOf(params, arguments.check, block_keys, splits);
  }
  if (error == cudaSuccess) {
    error = LaunchKernel<Decode<Config>>(GridOf<Config>(grid), launch, arguments);
  }
  if (error != cudaSuccess || arguments.unmerged == nullptr) return error;
  launch.dependent = true;
  return LaunchKernel<MergeSplits<Config::kHeadDim>>({grid, kMergeThreads}, launch, arguments);
}

template <DataType kCacheType>
auto* ForHeadDim(int head_dim) {
  if constexpr (IsHalf(kCacheType)) {
    if (head_dim <= 64) return LaunchAs<DecodeConfig<kCacheType, 64>>;
  }
  return head_dim <= 128 ? LaunchAs<DecodeConfig<kCacheType, 128>>
                         : LaunchAs<DecodeConfig<kCacheType, 256>>;
}

auto* ForCache(DataType type, int head_dim) {
  using enum DataType;
  if (type == kFloat16) return ForHeadDim<kFloat16>(head_dim);
  if (type == kBFloat16) return ForHeadDim<kBFloat16>(head_dim);
  return type == kFp8E4M3 ? ForHeadDim<kFp8E4M3>(head_dim) : ForHeadDim<kFp8E5M2>(head_dim);
}

}  // namespace

int64_t DecodeScratchBytes(int64_t rows, int head_dim, int multiprocessors) {
  const int64_t row_bytes = head_dim <= 128 ? sizeof(PartialRow<128>) : sizeof(PartialRow<256>);
  rows = std::min<int64_t>(rows, kMaxTileRows);
  return UnmergedBytes(multiprocessors) + multiprocessors * kSharedTilesPerSplit * rows * row_bytes;
}

cudaError_t LaunchDecode(const AttentionParams& params, const SequenceCheck& check, int queries,
                         bool options_are_constant, DecodeScratch scratch, const Launch& launch) {
  const int group = params.q_heads / params.kv_heads;
  DecodeArguments arguments{
      .params = params,
      .check = check,
      .group = group,
      .page_size = std::max(params.kv_rows, 1),
      .key_mask = params.dropout > 0 ? -uint32_t{Dropout::kGroupKeys} : ~0U,
      .scale = static_cast<float>(params.scale),
      .softcap = static_cast<float>(params.softcap),
      .inverse_softcap = params.softcap != 0 ? static_cast<float>(1 / params.softcap) : 0,
      .alters_scores = AltersScores(params),
      .drops = params.dropout > 0,
      .mask_bytes = params.mask.present() ? BitsOf(params.mask.type) / 8 : 0,
      .masked_keys = params.mask.present() ? check.max_kv_len : 0,
      .partials = reinterpret_cast<float*>(static_cast<char*>(scratch.data) +
                                           UnmergedBytes(launch.multiprocessors)),
      .starts_early = launch.dependent && options_are_constant,
      .overlaps_prefill = params.least_queries != 0,
      .copies_halves =
          !HasWholeUnits(params.k, params.head_dim) || !HasWholeUnits(params.v, params.v_head_dim)};
  const int rows = group * queries;
  if (few_rows::Takes(params, check, rows)) {
    return few_rows::LaunchDecode(arguments, rows, scratch.mailboxes, launch);
  }
  return ForCache(params.k.type, std::max(params.head_dim, params.v_head_dim))(
      arguments, static_cast<Segment*>(scratch.data), launch);
}

}  // namespace kernelwire::cuda::hopper
