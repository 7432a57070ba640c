// Launches a portable kernel, decides how many ways it splits the keys, and merges the splits.

#include <algorithm>
#include <cmath>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/portable/epilogue.cuh"
#include "kernels/cuda/attention/portable/query_tile.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kMostSplits = 256;
constexpr int kMergeWarps = 4;

int64_t OutputRows(const AttentionParams& params) {
  return int64_t{params.ragged_q ? 1 : params.batch} * params.q_rows * params.q_heads;
}

// A warp takes some columns of one row of o.
__global__ void __launch_bounds__(kMergeWarps* kWarpSize)
    MergeKernel(const __grid_constant__ TileArguments arguments, int rows, int warps_per_row) {
  const AttentionParams& params = arguments.params;
  const int warp = static_cast<int>(blockIdx.x) * kMergeWarps + Warp();
  const int row = warp / warps_per_row;
  if (row >= rows) return;
  const int64_t row_floats = arguments.splits.partials.head_stride;
  const RowMerge merge(arguments.splits.most, params.v_head_dim);
  const int column = merge.Column(warp % warps_per_row);
  const auto merged =
      merge.Run(static_cast<const float*>(arguments.splits.partials.data) + row * row_floats,
                PartialRowFloats(params.v_head_dim), column);
  if (!merge.Writes(column)) return;
  const int token = row / params.q_heads;
  StoreMerged(merged, params.o.type, column,
              FinishRow(params, token / params.q_rows, token % params.q_rows, row % params.q_heads,
                        merged.state, column == 0));
}

// The fewest splits that come close to filling whole waves of blocks.
float FillingSplits(float tiles_per_wave, int most_waves) {
  for (int waves = 1; waves < most_waves; ++waves) {
    const float splits = static_cast<float>(waves) / tiles_per_wave;
    if (std::floor(splits) >= 0.8F * splits) return splits;
  }
  return static_cast<float>(most_waves) / tiles_per_wave;
}

KeySplits ChooseSplits(const AttentionParams& params, int tile_rows, int resident_blocks,
                       const PortableLaunch& launch) {
  const int64_t rows = MeanPackedRows(params);
  const int64_t tiles = CeilDiv(rows, tile_rows) * params.batch * params.kv_heads;
  // Partial rows cost little beside the keys if a sequence has one tile. Then it also pays to even
  // out the last wave, and to keep blocks in reserve for the sequences that turn out longest.
  const bool decodes = rows <= tile_rows;
  KeySplits splits{
      .usual = FillingSplits(static_cast<float>(tiles) / static_cast<float>(resident_blocks),
                             decodes ? 4 : 1),
      .least_keys = std::max(kSplitKeys, 4 * static_cast<int>(std::min<int64_t>(rows, tile_rows)))};
  const bool may_be_uneven = decodes && params.sequences != nullptr && params.batch > 1;
  const float wanted =
      may_be_uneven && splits.usual >= 1 ? std::max(2 * splits.usual, 4.0F) : splits.usual;

  const int64_t part_floats = PartialRowFloats(params.v_head_dim);
  splits.most = static_cast<int>(std::clamp<int64_t>(
      std::min<int64_t>({static_cast<int64_t>(wanted), params.max_kv_len / splits.least_keys,
                         launch.scratch_floats / (OutputRows(params) * part_floats)}),
      1, kMostSplits));
  const int64_t row_floats = splits.most * part_floats;
  const int64_t token_floats = params.q_heads * row_floats;
  splits.partials = {.data = launch.scratch,
                     .type = DataType::kFloat32,
                     .outer_stride = params.ragged_q ? 0 : params.q_rows * token_floats,
                     .row_stride = token_floats,
                     .head_stride = row_floats};
  return splits;
}

}  // namespace

int64_t SplitScratchFloats(int64_t rows, int64_t keys, int64_t v_head_dim, int multiprocessors) {
  // As much output as the blocks that run at once can hold, in half of the registers.
  const int64_t most = int64_t{multiprocessors} << 15;
  const int64_t part_floats = PartialRowFloats(static_cast<int>(RoundUp(v_head_dim, 8)));
  if (keys <= 2 * kSplitKeys || rows > most / part_floats) return 0;
  return std::min(rows * part_floats * std::min<int64_t>(keys / kSplitKeys, kMostSplits), most);
}

cudaError_t LaunchTiles(const TileKernel& kernel, const AttentionParams& params,
                        const PortableLaunch& launch) {
  TileArguments arguments{.params = params,
                          .group = Extent(params.q_heads / params.kv_heads),
                          .page_size = Extent(params.kv_rows)};
  cudaError_t error = cudaFuncSetAttribute(
      kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes);
  if (error == cudaSuccess && launch.scratch_floats > 0 && OutputRows(params) > 0) {
    int resident = 0;
    error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel.function,
                                                          kernel.threads, kernel.shared_bytes);
    arguments.splits =
        ChooseSplits(params, kernel.rows, std::max(resident, 1) * launch.multiprocessors, launch);
  }

  constexpr int64_t kBlocksPerLaunch = int64_t{1} << 30;
  const int64_t tiles = SlotsPerKvHead(params, kernel.rows) * params.kv_heads;
  for (; arguments.first_tile < tiles && error == cudaSuccess;
       arguments.first_tile += kBlocksPerLaunch) {
    const dim3 blocks(std::min(tiles - arguments.first_tile, kBlocksPerLaunch),
                      arguments.splits.most);
    kernel.function<<<blocks, kernel.threads, kernel.shared_bytes, launch.stream>>>(arguments);
    error = cudaGetLastError();
  }
  if (error != cudaSuccess || arguments.splits.most == 1) return error;

  const auto rows = static_cast<int>(OutputRows(params));
  const int warps_per_row = RowMerge(arguments.splits.most, params.v_head_dim).warps();
  MergeKernel<<<CeilDiv(rows * warps_per_row, kMergeWarps), kMergeWarps * kWarpSize, 0,
                launch.stream>>>(arguments, rows, warps_per_row);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
