// mem_efficient on tensor cores, for heads so wide that one warp's registers cannot hold a row tile
// of the output. A block's eight warps form two groups of four, and a group shares its query rows:
//
//   q x k     each warp of the group takes a quarter of the block's keys;
//   softmax   the group agrees on each row's maximum, and pools its probabilities in shared memory;
//   p x v     each warp takes a quarter of the columns, over all of the block's keys.
//
// The queries stay in shared memory. Keys and values stream through a ring, in slices of one or
// two panels: each slice costs a barrier, at which the tensor cores fall idle.

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/portable/epilogue.cuh"
#include "kernels/cuda/attention/portable/online_softmax.cuh"
#include "kernels/cuda/attention/portable/products.cuh"
#include "kernels/cuda/attention/portable/tile_loader.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kHalfPanelColumns = kPanelColumns<DataType::kFloat16>;
constexpr int kGroups = 2;
constexpr int kGroupWarps = kHalfPanelColumns / 16;
constexpr int kThreads = kGroups * kGroupWarps * kWarpSize;
constexpr int kStages = 3;

// The output takes half of the registers, so twice the rows or blocks allow half the columns.
template <int kTilesPerWarp, int kPanelsPerSlice, int kQueryColumns, int kBlocksAtOnce = 1>
struct WideTiling {
  static constexpr int kBlocksPerSm = kBlocksAtOnce;
  static constexpr int kRowTiles = kTilesPerWarp;
  static constexpr int kKeyTiles = kTilesPerWarp;
  static constexpr int kRows = kGroups * kRowTiles * 16;
  static constexpr int kKeys = kGroupWarps * kKeyTiles * 16;
  static constexpr int kMaxHeadDim = kQueryColumns;
  static constexpr int kMaxValueHeadDim = kMaxWideHeadDim / kRowTiles / kBlocksPerSm;

  static constexpr int kSlicePanels = kPanelsPerSlice;
  static constexpr int kSliceColumns = kSlicePanels * kHalfPanelColumns;
  static constexpr int kSliceBytes = kSlicePanels * SharedTile<kKeys>::kPanelBytes;
  static_assert(kMaxHeadDim % kSliceColumns == 0);

  // The ring comes first.
  static constexpr int kProbabilitiesOffset = kStages * kSliceBytes;
  static constexpr int kExchangeOffset = kProbabilitiesOffset + kRows * kKeys * 2;
  static constexpr int kQueriesOffset = kExchangeOffset + kRows * kGroupWarps * sizeof(float);
  static constexpr int kSharedBytes = kQueriesOffset + kRows * kMaxHeadDim * 2;
};

using FastTiling = WideTiling<2, 2, 640>;
// For few rows, where a block mostly waits for memory.
using ShortTiling = WideTiling<1, 2, 640, 2>;
using CompactTiling = WideTiling<1, 1, kMaxWideHeadDim>;
static_assert(FastTiling::kSharedBytes <= 227 * 1024, "It should fit sm_90.");
static_assert(CompactTiling::kSharedBytes <= 99 * 1024, "It must fit sm_86.");

// Yields, for each block of the tile's keys, the slices of k and then those of v. Taking a slice
// includes a __syncthreads(), and invalidates the slice before.
template <DataType kType, typename Tiling>
class SliceRing {
 public:
  using Slice = SharedTile<Tiling::kKeys>;

  __device__ __forceinline__ SliceRing(const TileArguments& arguments,
                                       const QueryTile<Tiling::kRows>& tile, int32_t first_key)
      : params_(arguments.params),
        loader_(arguments, tile),
        key_(first_key),
        end_key_(tile.keys.end) {
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) Fill(stage);
  }

  __device__ __forceinline__ Slice NextKeys() { return Next(params_.k); }
  __device__ __forceinline__ Slice NextValues() { return Next(params_.v); }

 private:
  __device__ __forceinline__ Slice Next(const AttentionTensor& cache) {
    const int previous = stage_;
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    const Slice slice(stage_ * Tiling::kSliceBytes);
    loader_.template Await<Tiling::kSlicePanels, kStages - 2>(slice, cache);
    Fill(previous);
    return slice;
  }

  __device__ __forceinline__ void Fill(int stage) {
    if (key_ < end_key_) {
      const int32_t width = in_values_ ? params_.v_head_dim : params_.head_dim;
      loader_.template LoadKeys<Tiling::kSlicePanels>(Slice(stage * Tiling::kSliceBytes),
                                                      in_values_ ? params_.v : params_.k, width,
                                                      key_, column_);
      column_ += Tiling::kSliceColumns;
      if (column_ >= width) {
        if (in_values_) key_ += Tiling::kKeys;
        in_values_ = !in_values_;
        column_ = 0;
      }
    }
    CommitCopies();
  }

  const AttentionParams& params_;
  TileLoader<kType, kThreads, Tiling::kRows> loader_;
  int stage_ = kStages - 1;  // Of the slice that was yielded last.
  // The slice to load next.
  int32_t key_;
  int32_t end_key_;
  int32_t column_ = 0;
  bool in_values_ = false;
};

// Reduces a number per row over the group's warps, in a fixed order. It includes a __syncthreads(),
// and there must be another before the next call.
template <typename PerRow, typename Combine>
__device__ __forceinline__ PerRow CombineOverGroup(float4* exchange, PerRow numbers,
                                                   Combine combine) {
  constexpr int kRows = std::tuple_size_v<PerRow>;
  exchange += Lane() / 4;
  if (Lane() % 4 == 0) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      reinterpret_cast<float*>(exchange + 8 * r)[Warp() % kGroupWarps] = numbers[r];
    }
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float4 all = exchange[8 * r];
    numbers[r] = combine(combine(all.x, all.y), combine(all.z, all.w));
  }
  return numbers;
}

// Adds probabilities x values to the warp's 16 columns of each panel of the output.
template <DataType kType, typename Tiling, typename Output>
__device__ __forceinline__ void AddValues(SharedTile<Tiling::kRows> probabilities,
                                          SliceRing<kType, Tiling>& ring, int slices,
                                          Output& output) {
  constexpr int kKSteps = Tiling::kKeys / 16;
  auto values = ring.NextValues();  // Its barrier also completes the probabilities.
  MmaFragment left[kKSteps][Tiling::kRowTiles];
#pragma unroll
  for (int k_step = 0; k_step < kKSteps; ++k_step) {
#pragma unroll
    for (int i = 0; i < Tiling::kRowTiles; ++i) left[k_step][i] = probabilities.Left(i, k_step);
  }
#pragma unroll 1
  for (int slice = 0;; values = ring.NextValues()) {
    // Registers cannot be indexed, so each slice has a branch of its own.
#pragma unroll
    for (int branch = 0; branch < Tiling::kMaxValueHeadDim / Tiling::kSliceColumns; ++branch) {
      if (branch != slice) continue;
#pragma unroll
      for (int step = 0; step < kKSteps * Tiling::kSlicePanels; ++step) {
        const int k_step = step / Tiling::kSlicePanels;
        const int panel = step % Tiling::kSlicePanels;
        const MmaFragment right = values.FromPanel(panel).Right(k_step, Warp() % kGroupWarps);
#pragma unroll
        for (int i = 0; i < Tiling::kRowTiles; ++i) {
          MultiplyAdd<kType>(left[k_step][i], right, output, i,
                             branch * Tiling::kSlicePanels + panel);
        }
      }
    }
    if (++slice == slices) break;
  }
}

template <DataType kType, typename Tiling>
__global__ void __launch_bounds__(kThreads, Tiling::kBlocksPerSm)
    WideKernel(const __grid_constant__ TileArguments arguments) {
  constexpr int kRows = Tiling::kRows;
  constexpr int kKeys = Tiling::kKeys;
  const AttentionParams& params = arguments.params;
  const QueryTile<kRows> tile(arguments);
  if (EndIfIdle(arguments, tile)) return;

  const int member = Warp() % kGroupWarps;
  const int group_row = Warp() / kGroupWarps * Tiling::kRowTiles * 16;
  const int warp_key = member * Tiling::kKeyTiles * 16;
  const int key_slices = CeilDiv(params.head_dim, Tiling::kSliceColumns);
  const int value_slices = CeilDiv(params.v_head_dim, Tiling::kSliceColumns);
  const SharedTile<kRows> queries(Tiling::kQueriesOffset);
  const auto probabilities = SharedTile<kRows>(Tiling::kProbabilitiesOffset).FromRow(group_row);
  float4* exchange =
      reinterpret_cast<float4*>(SharedMemory() + Tiling::kExchangeOffset) + group_row;
  OnlineSoftmax<kRows, Tiling::kRowTiles, Tiling::kKeyTiles> softmax(params, tile, group_row);
  Accumulator<Tiling::kRowTiles, Tiling::kMaxValueHeadDim / kHalfPanelColumns> output;

  int32_t key = tile.keys.empty() ? tile.keys.end : tile.keys.begin / kKeys * kKeys;
  if (key < tile.keys.end) {
    TileLoader<kType, kThreads, kRows>(arguments, tile)
        .LoadQueries(queries, key_slices * Tiling::kSlicePanels);
  }
  for (SliceRing<kType, Tiling> ring(arguments, tile, key); key < tile.keys.end; key += kKeys) {
    Accumulator<Tiling::kRowTiles, Tiling::kKeyTiles> scores;
#pragma unroll 1
    for (int slice = 0; slice < key_slices; ++slice) {
      const auto rows = queries.FromRow(group_row).FromPanel(slice * Tiling::kSlicePanels);
      const auto keys = ring.NextKeys().FromRow(warp_key);
#pragma unroll
      for (int k_step = 0; k_step < Tiling::kSliceColumns / 16; ++k_step) {
        AddScores<kType>(rows, keys, k_step, scores);
      }
    }

    auto maxima = softmax.Adjust(scores, key + warp_key);
#pragma unroll
    for (float& maximum : maxima) maximum = QuadMax(maximum);
    softmax.Raise(CombineOverGroup(exchange, maxima, [](float a, float b) { return fmaxf(a, b); }),
                  output);
    softmax.Drop(scores, key + warp_key);
#pragma unroll
    for (int i = 0; i < Tiling::kRowTiles; ++i) {
#pragma unroll
      for (int j = 0; j < Tiling::kKeyTiles; ++j) {
        probabilities.Store(softmax.template TakeProbabilities<kType>(scores, i, j), i,
                            warp_key / 16 + j);
      }
    }
    AddValues(probabilities, ring, value_slices, output);
  }

  const auto sums =
      CombineOverGroup(exchange, softmax.Sums(), [](float a, float b) { return a + b; });
  const OutputPlace place{.first_column = member * 16, .tile_stride = kHalfPanelColumns};
  const RowTarget target = EndRow(arguments, tile, group_row + output.Row(softmax.OwnRow()),
                                  softmax.OwnState(sums), member == 0);
  StoreOutput<kType>(output, TargetType(arguments), params.v_head_dim, place, target);
}

template <typename Tiling>
TileKernel KernelOf(DataType type) {
  return {type == DataType::kFloat16 ? WideKernel<DataType::kFloat16, Tiling>
                                     : WideKernel<DataType::kBFloat16, Tiling>,
          Tiling::kRows, kThreads, Tiling::kSharedBytes};
}

}  // namespace

cudaError_t LaunchWideAttention(const AttentionParams& params, const PortableLaunch& launch) {
  const bool fits = params.head_dim <= FastTiling::kMaxHeadDim &&
                    params.v_head_dim <= FastTiling::kMaxValueHeadDim &&
                    FastTiling::kSharedBytes <= launch.shared_memory_bytes;
  // Blocks that have an SM each, and keys that are not split, do better with longer blocks of keys.
  const bool is_sparse = int64_t{params.batch} * params.kv_heads <= launch.multiprocessors &&
                         launch.scratch_floats == 0 && params.max_kv_len > ShortTiling::kKeys;
  const bool is_short = MeanPackedRows(params) <= ShortTiling::kRows && !is_sparse;
  const auto kernel_of = !fits      ? KernelOf<CompactTiling>
                         : is_short ? KernelOf<ShortTiling>
                                    : KernelOf<FastTiling>;
  return LaunchTiles(kernel_of(params.q.type), params, launch);
}

}  // namespace kernelwire::cuda
