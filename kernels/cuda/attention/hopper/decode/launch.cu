#include <algorithm>
#include <bit>

#include "kernels/cuda/attention/hopper/decode/few_rows/launch.h"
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

bool IsUneven(const AttentionParams& params) { return params.ragged_q && params.batch > 1; }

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

// Fills in the arguments that depend on the tiles and the grid.
cudaError_t LaunchManyRows(DecodeArguments& arguments, int mean_rows, Segment* unmerged,
                           const Launch& launch) {
  const AttentionParams& params = arguments.params;
  const int most_rows = params.q_rows * arguments.group.divisor;
  const DecodeKernel kernel = ChooseKernel(params, mean_rows);
  const int block_keys = kernel.block_keys;
  const int tile_rows = std::min(most_rows, kernel.tile_rows);

  // A segment takes some microseconds to begin and end, in which its thread block reads nothing.
  // Where there are many, a second thread block fills the gaps. It would only add to the merging
  // otherwise.
  const bool doubles_up = kernel.shares_multiprocessor &&
                          int64_t{params.batch} * params.kv_heads >= 3 * launch.multiprocessors;
  const int resident = launch.multiprocessors * (doubles_up ? kMaxBlocksPerMultiprocessor : 1);

  // In an uneven batch, most thread blocks of further tiles might have nothing to do.
  const int tiles = IsUneven(params) ? 1 : std::min(CeilDiv(most_rows, tile_rows), resident);
  const int64_t blocks = int64_t{params.batch} * CeilDiv(params.max_kv_len, block_keys);
  const int splits =
      std::max<int>(std::min<int64_t>(resident / params.kv_heads / tiles, blocks), 1);
  const dim3 grid(params.kv_heads, splits, tiles);

  const bool paged = params.page_table != nullptr;
  arguments.key_bits = std::countr_zero<uint32_t>(block_keys);
  arguments.pass_rows = tiles * tile_rows;
  arguments.splits = splits;
  arguments.tile_rows = tile_rows;
  arguments.even = EvenSplitsOf(params, arguments.check, block_keys, splits);
  if (MergesApart(kernel, mean_rows, splits, params.batch)) arguments.unmerged = unmerged;
  arguments.gathers_rows = paged && params.kv_rows % kPageSizeMultiple != 0;
  cudaError_t error = arguments.cache.Encode(params, block_keys);
  if (paged && !arguments.gathers_rows) arguments.key_mask = -arguments.cache.box_rows;
  if (error == cudaSuccess) error = kernel.launch(arguments, grid, launch);
  if (error != cudaSuccess || arguments.unmerged == nullptr) return error;
  if (kernel.head_dim == 64) return LaunchMerge<64>(arguments, grid, launch);
  return kernel.head_dim == 128 ? LaunchMerge<128>(arguments, grid, launch)
                                : LaunchMerge<256>(arguments, grid, launch);
}

}  // namespace

int64_t DecodeScratchBytes(int64_t rows, int head_dim, int multiprocessors) {
  const int64_t row_bytes = head_dim <= 128 ? sizeof(PartialRow<128>) : sizeof(PartialRow<256>);
  rows = std::min<int64_t>(kMaxBlocksPerMultiprocessor * rows,
                           head_dim <= 128 ? kMaxTileRows : kWarpgroupRows);
  return UnmergedBytes(multiprocessors) + multiprocessors * kSharedTilesPerSplit * rows * row_bytes;
}

cudaError_t LaunchDecode(const AttentionParams& params, const SequenceCheck& check,
                         bool options_are_constant, void* scratch, const Launch& launch) {
  const int group = params.q_heads / params.kv_heads;
  DecodeArguments arguments{
      .params = params,
      .check = check,
      .group = group,
      .page_size = std::max(params.kv_rows, 1),
      .scale = static_cast<float>(params.scale),
      .softcap = static_cast<float>(params.softcap),
      .inverse_softcap = params.softcap != 0 ? static_cast<float>(1 / params.softcap) : 0,
      .alters_scores = AltersScores(params),
      .mask_bytes = params.mask.present() ? BitsOf(params.mask.type) / 8 : 0,
      .masked_keys = params.mask.present() ? check.max_kv_len : 0,
      .partials = reinterpret_cast<float*>(static_cast<char*>(scratch) +
                                           UnmergedBytes(launch.multiprocessors)),
      .counters = launch.counters,
      .starts_early = launch.dependent && options_are_constant};
  const int mean_rows =
      group * (IsUneven(params) ? CeilDiv(params.q_rows, params.batch) : params.q_rows);
  return few_rows::Takes(params, check, mean_rows, launch.multiprocessors)
             ? few_rows::LaunchDecode(arguments, mean_rows, launch)
             : LaunchManyRows(arguments, mean_rows, static_cast<Segment*>(scratch), launch);
}

}  // namespace kernelwire::cuda::hopper
