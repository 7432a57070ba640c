// flash_attn/portable. Each of a block's four warps owns some query rows and keeps their scores and
// output in registers. Shared memory holds the queries, one block of keys and one of values: the
// values load while q x k runs, and the next keys while the probabilities multiply the values.

#include <algorithm>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/portable/epilogue.cuh"
#include "kernels/cuda/attention/portable/online_softmax.cuh"
#include "kernels/cuda/attention/portable/tile_loader.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

// Smaller head dims are padded with zeros. Scores and output take up to 192 registers of a thread,
// and the tiles up to 96 KB, so that two blocks share a multiprocessor of an H100.
template <int kPaddedHeadDim, int kRowTilesPerWarp>
struct FlashTiling {
  static constexpr int kPanels = kPaddedHeadDim / kPanelColumns;
  static constexpr int kColumnTiles = kPaddedHeadDim / 16;
  static constexpr int kRowTiles = kRowTilesPerWarp;
  static constexpr int kRows = kWarps * kRowTiles * 16;
  static constexpr int kKeys = kPaddedHeadDim <= 64 ? 128 : 64;
  static constexpr int kKeyTiles = kKeys / 16;

  static constexpr int kKeysOffset = kPanels * SharedTile<kRows>::kPanelBytes;
  static constexpr int kValuesOffset = kKeysOffset + kPanels * SharedTile<kKeys>::kPanelBytes;
  static constexpr int kSharedBytes = kValuesOffset + kPanels * SharedTile<kKeys>::kPanelBytes;
};

template <DataType kType, typename Tiling>
__global__ void __launch_bounds__(kThreads)
    FlashKernel(const __grid_constant__ AttentionParams params, int64_t first_tile) {
  constexpr int kRows = Tiling::kRows;
  constexpr int kKeys = Tiling::kKeys;
  constexpr int kPanels = Tiling::kPanels;
  const QueryTile<kRows> tile(params, first_tile + blockIdx.x);
  if (tile.empty()) return;

  const int warp_row = Warp() * Tiling::kRowTiles * 16;
  const SharedTile<kRows> queries(0);
  const SharedTile<kKeys> keys(Tiling::kKeysOffset);
  const SharedTile<kKeys> values(Tiling::kValuesOffset);
  const TileLoader<kType, kThreads, kRows> loader(params, tile);
  OnlineSoftmax<kRows, Tiling::kRowTiles, Tiling::kKeyTiles> softmax(params, tile,
                                                                     tile.first_row + warp_row);
  Accumulator<Tiling::kRowTiles, Tiling::kColumnTiles> output;

  int32_t key = tile.keys.empty() ? tile.keys.end : tile.keys.begin / kKeys * kKeys;
  if (key < tile.keys.end) {
    loader.LoadQueries(queries, kPanels);
    loader.template LoadKeys<kPanels>(keys, params.k, params.head_dim, key);
    CommitCopies();
  }
  for (; key < tile.keys.end; key += kKeys) {
    loader.template Await<kPanels, 0>(keys, params.k);
    loader.template LoadKeys<kPanels>(values, params.v, params.v_head_dim, key);
    CommitCopies();

    Accumulator<Tiling::kRowTiles, Tiling::kKeyTiles> scores;
#pragma unroll
    for (int k_step = 0; k_step < Tiling::kColumnTiles; ++k_step) {
      AddScores<kType>(queries.FromRow(warp_row), keys, k_step, scores);
    }

    loader.template Await<kPanels, 0>(values, params.v);
    if (key + kKeys < tile.keys.end) {
      loader.template LoadKeys<kPanels>(keys, params.k, params.head_dim, key + kKeys);
      CommitCopies();
    }

    softmax.Raise(softmax.Adjust(scores, key), output);
    softmax.Drop(scores, key);
#pragma unroll
    for (int k_step = 0; k_step < Tiling::kKeyTiles; ++k_step) {
      MmaFragment probabilities[Tiling::kRowTiles];
#pragma unroll
      for (int i = 0; i < Tiling::kRowTiles; ++i) {
        probabilities[i] = softmax.template TakeProbabilities<kType>(scores, i, k_step);
      }
#pragma unroll
      for (int j = 0; j < Tiling::kColumnTiles; ++j) {
        const MmaFragment value = values.Right(k_step, j);
#pragma unroll
        for (int i = 0; i < Tiling::kRowTiles; ++i) {
          MultiplyAdd<kType>(probabilities[i], value, output, i, j);
        }
      }
    }
  }
  StoreOutput<kType>(params, tile, {.first_row = tile.first_row + warp_row}, output,
                     softmax.Finish(softmax.Sums(), /*writes_lse=*/true));
}

template <typename Tiling>
cudaError_t Launch(const AttentionParams& params, cudaStream_t stream) {
  const TileKernel kernel = params.q.type == DataType::kFloat16
                                ? FlashKernel<DataType::kFloat16, Tiling>
                                : FlashKernel<DataType::kBFloat16, Tiling>;
  return LaunchTiles(kernel, Tiling::kRows, kThreads, Tiling::kSharedBytes, params, stream);
}

// Tall tiles read shared memory half as often. They pay only if there are rows to fill them, and
// enough tiles for two on each SM.
template <int kPaddedHeadDim>
cudaError_t LaunchTallOrShort(const AttentionParams& params, int multiprocessors,
                              cudaStream_t stream) {
  using Tall = FlashTiling<kPaddedHeadDim, 2>;
  using Short = FlashTiling<kPaddedHeadDim, 1>;
  const int64_t tall_tiles = SlotsPerHead(params, Tall::kRows) * params.q_heads;
  const int32_t mean_rows = params.ragged_q ? params.q_rows / params.batch : params.q_rows;
  return mean_rows > Short::kRows && tall_tiles > multiprocessors ? Launch<Tall>(params, stream)
                                                                  : Launch<Short>(params, stream);
}

}  // namespace

cudaError_t LaunchFlashAttention(const AttentionParams& params, int multiprocessors,
                                 cudaStream_t stream) {
  const int32_t head_dim = std::max(params.head_dim, params.v_head_dim);
  if (head_dim <= 64) return LaunchTallOrShort<64>(params, multiprocessors, stream);
  if (head_dim <= 128) return LaunchTallOrShort<128>(params, multiprocessors, stream);
  return Launch<FlashTiling<kMaxFlashHeadDim, 1>>(params, stream);
}

}  // namespace kernelwire::cuda
