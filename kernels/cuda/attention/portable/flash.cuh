#pragma once

// flash_attn/portable, and mem_efficient in float32. Each of a block's four warps owns some query
// rows, or with few rows some of the keys, and keeps their scores and output in registers. Shared
// memory holds the queries, one block of keys and one of values: the values load while q x k runs,
// and the next keys while the probabilities multiply the values.

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/portable/epilogue.cuh"
#include "kernels/cuda/attention/portable/online_softmax.cuh"
#include "kernels/cuda/attention/portable/products.cuh"
#include "kernels/cuda/attention/portable/tile_loader.cuh"

namespace kernelwire::cuda {

inline constexpr int kFlashWarps = 4;
inline constexpr int kFlashThreads = kFlashWarps * kWarpSize;
// A tile of so few rows is shared by all the warps.
inline constexpr int kDecodeRows = 16;

// Smaller head dims are padded with zeros.
template <DataType kElementType, int kPaddedHeadDim, int kTileRows, int kBlockKeys>
struct FlashTiling {
  static constexpr DataType kType = kElementType;
  static constexpr int kHeadDim = kPaddedHeadDim;
  static constexpr int kRows = kTileRows;
  static constexpr int kKeys = kBlockKeys;
  static constexpr int kPanels = kHeadDim / kPanelColumns<kType>;
  static constexpr bool kWarpsSplitKeys = kRows == kDecodeRows;
  static constexpr int kWarpRows = kWarpsSplitKeys ? kRows : kRows / kFlashWarps;
  static constexpr int kWarpKeys = kWarpsSplitKeys ? kKeys / kFlashWarps : kKeys;

  static constexpr int kKeysOffset = kPanels * SharedTile<kRows>::kPanelBytes;
  static constexpr int kValuesOffset = kKeysOffset + kPanels * SharedTile<kKeys>::kPanelBytes;
  static constexpr int kSharedBytes = kValuesOffset + kPanels * SharedTile<kKeys>::kPanelBytes;
  static_assert(kSharedBytes <= 99 * 1024, "It must fit sm_86.");
};

// Merges and stores the rows of warps that split the keys. Their partial rows replace the tiles.
template <typename Tiling, typename Softmax, typename Output>
__device__ __forceinline__ void StoreOverWarps(const TileArguments& arguments,
                                               const QueryTile<kDecodeRows>& tile,
                                               const Softmax& softmax, Output& output) {
  constexpr int kRowFloats = PartialRowFloats(Tiling::kHeadDim);
  constexpr int kWarpFloats = kDecodeRows * kRowFloats;
  static_assert(kFlashWarps * kWarpFloats * sizeof(float) <= Tiling::kSharedBytes);
  const int32_t columns = arguments.params.v_head_dim;
  auto* const partials = reinterpret_cast<float*>(SharedMemory());
  const int own_row = Output::Row(Softmax::OwnRow());
  const RowTarget target = SuspendRow(partials + Warp() * kWarpFloats + own_row * kRowFloats,
                                      columns, softmax.OwnState(softmax.Sums()), true);
  StoreOutput<Tiling::kType>(output, DataType::kFloat32, columns, {}, target);
  __syncthreads();

  const RowMerge merge(kFlashWarps, columns);
  for (int row = Warp(); row < kDecodeRows && tile.Row(row).query < tile.sequence.q_rows;
       row += kFlashWarps) {
    for (int part = 0; part < merge.warps(); ++part) {
      const int column = merge.Column(part);
      const auto merged = merge.Run(partials + row * kRowFloats, kWarpFloats, column);
      if (!merge.Writes(column)) continue;
      StoreMerged(merged, TargetType(arguments), column,
                  EndRow(arguments, tile, row, merged.state, column == 0));
    }
  }
}

template <typename Tiling>
__global__ void __launch_bounds__(kFlashThreads)
    FlashKernel(const __grid_constant__ TileArguments arguments) {
  constexpr DataType kType = Tiling::kType;
  constexpr int kRows = Tiling::kRows;
  constexpr int kKeys = Tiling::kKeys;
  constexpr int kPanels = Tiling::kPanels;
  const AttentionParams& params = arguments.params;
  const QueryTile<kRows> tile(arguments);
  if (EndIfIdle(arguments, tile)) return;

  const int warp_row = Tiling::kWarpsSplitKeys ? 0 : Warp() * Tiling::kWarpRows;
  const int warp_key = Tiling::kWarpsSplitKeys ? Warp() * Tiling::kWarpKeys : 0;
  const SharedTile<kRows> queries(0);
  const SharedTile<kKeys> keys(Tiling::kKeysOffset);
  const SharedTile<kKeys> values(Tiling::kValuesOffset);
  const TileLoader<kType, kFlashThreads, kRows> loader(arguments, tile);
  using Softmax = OnlineSoftmax<kRows, Tiling::kWarpRows / 16, Tiling::kWarpKeys / 16>;
  Softmax softmax(params, tile, warp_row);
  Accumulator<Tiling::kWarpRows / 16, Tiling::kHeadDim / 16> output;

  const auto load = [&](SharedTile<kKeys> to, const AttentionTensor& cache, int32_t columns,
                        int32_t key) {
    if (key < tile.keys.end) loader.template LoadKeys<kPanels>(to, cache, columns, key);
    CommitCopies();
  };
  int32_t key = tile.keys.empty() ? tile.keys.end : tile.keys.begin / kKeys * kKeys;
  if (key < tile.keys.end) loader.LoadQueries(queries, kPanels);
  load(keys, params.k, params.head_dim, key);
  // Few rows are bound by memory. So each tile is refilled as soon as it is free, and not after the
  // other has arrived, at the price of another barrier.
  constexpr bool kEager = Tiling::kWarpsSplitKeys;
  if constexpr (kEager) load(values, params.v, params.v_head_dim, key);
  for (; key < tile.keys.end; key += kKeys) {
    loader.template Await<kPanels, kEager>(keys, params.k);
    if constexpr (!kEager) load(values, params.v, params.v_head_dim, key);

    typename Softmax::Scores scores;
    Products<kType, kPanels>::Score(queries.FromRow(warp_row), keys.FromRow(warp_key),
                                    params.head_dim, scores);
    kEager ? __syncthreads() : loader.template Await<kPanels, 0>(values, params.v);
    load(keys, params.k, params.head_dim, key + kKeys);

    softmax.Raise(softmax.Adjust(scores, key + warp_key), output);
    softmax.Drop(scores, key + warp_key);
    if constexpr (kEager) loader.template Await<kPanels, 1>(values, params.v);
    Products<kType, kPanels>::AddValues(softmax, scores, values.FromRow(warp_key),
                                        params.v_head_dim, output);
    if constexpr (kEager) {
      __syncthreads();
      load(values, params.v, params.v_head_dim, key + kKeys);
    }
  }

  if constexpr (Tiling::kWarpsSplitKeys) {
    StoreOverWarps<Tiling>(arguments, tile, softmax, output);
  } else {
    const RowTarget target = EndRow(arguments, tile, warp_row + output.Row(Softmax::OwnRow()),
                                    softmax.OwnState(softmax.Sums()), true);
    StoreOutput<kType>(output, TargetType(arguments), params.v_head_dim, {}, target);
  }
}

template <DataType kType, int kHeadDim, int kRows, int kKeys>
inline constexpr TileKernel kFlashKernel = {
    FlashKernel<FlashTiling<kType, kHeadDim, kRows, kKeys>>, kRows, kFlashThreads,
    FlashTiling<kType, kHeadDim, kRows, kKeys>::kSharedBytes};

}  // namespace kernelwire::cuda
