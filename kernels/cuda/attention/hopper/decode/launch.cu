#include <algorithm>
#include <bit>

#include "kernels/cuda/attention/hopper/decode/kernel.cuh"
#include "kernels/cuda/attention/hopper/decode/launch.h"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kMaxTileRows = 2 * kWarpgroupRows;
// With more rows, warps that each read all the keys would fall behind the memory.
constexpr int kMaxRowsForWarps = kRowsPerWarp;
// A second launch takes about as long as so many trips of the last split to L2.
constexpr int kMaxMergeTrips = 2;
constexpr int kMaxBlocksPerMultiprocessor = 2;

// For sequences with about so many query rows for a KV head.
DecodeKernel ChooseKernel(const AttentionParams& params, int rows) {
  const int head_dim = std::max(params.head_dim, params.v_head_dim);
  if (head_dim > 128) return DecodeKernelForAnyHeadDim(params.k.type);
  const Multiplier multiplier =
      rows <= kMaxRowsForWarps ? Multiplier::kWarp : Multiplier::kWarpgroup;
  if (IsOcpFp8(params.k.type)) return DecodeKernelForFp8(params.k.type, head_dim, multiplier);
  return params.k.type == DataType::kFloat16
             ? DecodeKernel::For<DataType::kFloat16>(head_dim, multiplier)
             : DecodeKernel::For<DataType::kBFloat16>(head_dim, multiplier);
}

// A segment takes some microseconds to begin and end, in which its thread block reads nothing.
// Where there are many, wider head sets make them fewer, and a second thread block fills the gaps.
// Both would only add to the merging otherwise.
bool AreMany(int64_t segments, int multiprocessors) { return segments >= 3 * multiprocessors; }

bool CanGiveEachWarpAHead(const DecodeKernel& kernel, const AttentionParams& params) {
  const int queries = params.ragged_q ? params.q_rows - (params.batch - 1) : params.q_rows;
  const int slice_keys = kernel.block_keys / kernel.consumer_warps;
  return !kernel.has_warpgroups && params.kv_heads % kernel.consumer_warps == 0 &&
         (params.page_table == nullptr || params.kv_rows % slice_keys == 0) &&
         std::max(queries, 1) <= kRowsPerWarp / (params.q_heads / params.kv_heads);
}

int64_t UnmergedBytes(int multiprocessors) {
  return RoundUp<int64_t>(
      multiprocessors * kMaxBlocksPerMultiprocessor * kSharedTilesPerSplit * sizeof(Segment), 256);
}

// Whether a tile's partial rows are too many for the last split to merge, if sequences are alike.
bool MergesApart(const DecodeKernel& kernel, int rows, int splits, int batch) {
  const int chunks = std::min(rows, kernel.tile_rows) * kernel.head_dim / PartialChunk::kColumns;
  const int lanes_per_chunk = CeilDiv(CeilDiv(splits, batch), kMostLoadsInFlight);
  return splits > 1 &&
         chunks * lanes_per_chunk > kMaxMergeTrips * kernel.consumer_warps * kWarpSize;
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

template <int kHeadDim>
cudaError_t LaunchMerge(const DecodeArguments& arguments, dim3 blocks, Launch launch) {
  launch.dependent = true;
  return LaunchKernel<MergeSplits<kHeadDim>>({blocks, kMergeThreads}, launch, arguments);
}

}  // namespace

int64_t DecodeScratchBytes(int64_t rows, int head_dim, int multiprocessors) {
  const int64_t row_bytes = head_dim <= 128 ? sizeof(PartialRow<128>) : sizeof(PartialRow<256>);
  // A multiprocessor works on up to eight KV heads at once.
  rows = std::min<int64_t>(8 * rows, head_dim <= 128 ? kMaxTileRows : kWarpgroupRows);
  return UnmergedBytes(multiprocessors) + multiprocessors * kSharedTilesPerSplit * rows * row_bytes;
}

cudaError_t LaunchDecode(const AttentionParams& params, const SequenceCheck& check, void* scratch,
                         const Launch& launch) {
  const int group = params.q_heads / params.kv_heads;
  const int most_rows = params.q_rows * group;
  const bool is_uneven = params.ragged_q && params.batch > 1;
  const int mean_rows = is_uneven ? CeilDiv(params.q_rows, params.batch) * group : most_rows;
  const DecodeKernel kernel = ChooseKernel(params, mean_rows);

  const auto has_many_segments = [&](int head_sets) {
    return AreMany(int64_t{params.batch} * head_sets, launch.multiprocessors);
  };
  const bool has_head_per_warp =
      has_many_segments(params.kv_heads) && CanGiveEachWarpAHead(kernel, params);
  const int kv_heads = has_head_per_warp ? kernel.consumer_warps : 1;  // Of a head set.
  const int head_sets = params.kv_heads / kv_heads;
  const int block_keys = kernel.block_keys / kv_heads;
  const int tile_rows =
      kv_heads *
      std::min(most_rows, has_head_per_warp ? kRowsPerWarp / group * group : kernel.tile_rows);

  const bool doubles_up = kernel.shares_multiprocessor && has_many_segments(head_sets);
  const int resident = launch.multiprocessors * (doubles_up ? kMaxBlocksPerMultiprocessor : 1);

  // In an uneven batch, most thread blocks of further tiles might have nothing to do.
  const int tiles = is_uneven ? 1 : std::min(CeilDiv(kv_heads * most_rows, tile_rows), resident);
  const int64_t blocks = int64_t{params.batch} * CeilDiv(params.max_kv_len, block_keys);
  const int splits = std::max<int>(std::min<int64_t>(resident / head_sets / tiles, blocks), 1);
  const dim3 grid(head_sets, splits, tiles);

  const bool paged = params.page_table != nullptr;
  DecodeArguments arguments{
      .params = params,
      .check = check,
      .group = group,
      .set_heads = kv_heads * group,
      .kv_head_bits = std::countr_zero<uint32_t>(kv_heads),
      .key_bits = std::countr_zero<uint32_t>(block_keys),
      .page_size = std::max(params.kv_rows, 1),
      .pass_rows = tiles * tile_rows,
      .splits = splits,
      .tile_rows = tile_rows,
      .scale = static_cast<float>(params.scale),
      .softcap = static_cast<float>(params.softcap),
      .inverse_softcap = params.softcap != 0 ? static_cast<float>(1 / params.softcap) : 0,
      .alters_scores = AltersScores(params),
      .mask_bytes = params.mask.present() ? BitsOf(params.mask.type) / 8 : 0,
      .masked_keys = params.mask.present() ? check.max_kv_len : 0,
      .even = EvenSplitsOf(params, check, block_keys, splits),
      .partials = reinterpret_cast<float*>(static_cast<char*>(scratch) +
                                           UnmergedBytes(launch.multiprocessors)),
      .unmerged = MergesApart(kernel, mean_rows, splits, params.batch)
                      ? static_cast<Segment*>(scratch)
                      : nullptr,
      .counters = launch.counters,
      .dependent = launch.dependent,
      .gathers_rows = paged && params.kv_rows % kPageSizeMultiple != 0};
  cudaError_t error = arguments.cache.Encode(params, block_keys, kv_heads);
  arguments.key_mask =
      paged && !arguments.gathers_rows ? -(arguments.cache.box_rows / kv_heads) : -1;
  if (error == cudaSuccess) error = kernel.launch(arguments, grid, launch);
  if (error != cudaSuccess || arguments.unmerged == nullptr) return error;
  if (kernel.head_dim == 64) return LaunchMerge<64>(arguments, grid, launch);
  return kernel.head_dim == 128 ? LaunchMerge<128>(arguments, grid, launch)
                                : LaunchMerge<256>(arguments, grid, launch);
}

}  // namespace kernelwire::cuda::hopper
