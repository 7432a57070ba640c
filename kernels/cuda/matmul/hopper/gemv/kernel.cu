// The kernel for a linear layer with one row. It is bound by memory, and often by the wait between
// two kernels. docs/matmul-kernels.md explains it.

#include <algorithm>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/matmul/hopper/gemv/config.cuh"
#include "kernels/cuda/matmul/hopper/gemv/gemv.h"
#include "kernels/cuda/matmul/hopper/gemv/ring.cuh"
#include "kernels/cuda/matmul/hopper/gemv/row.cuh"
#include "kernels/cuda/matmul/hopper/gemv/sums.cuh"
#include "kernels/cuda/matmul/hopper/skinny/epilogue.cuh"

namespace kernelwire::cuda::hopper {
namespace gemv {
namespace {

// What a block keeps of a tile until its end.
template <typename Config>
struct Tile {
  TileSums<Config::kWarps> sums;
  PairEpilogue epilogues[kHalfColumns];
};

// A block needs over half of a multiprocessor, and must. If two kernels' blocks could share one, it
// would sometimes get two of the same kernel, and take twice as long as the others.
template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    Gemv(const __grid_constant__ Arguments arguments) {
  constexpr int kWarps = Config::kWarps;
  extern __shared__ __align__(128) uint8_t memory[];
  auto* const stages = reinterpret_cast<Ring<Config>::Stages*>(memory);
  auto* const tiles = reinterpret_cast<Tile<Config>*>(memory + arguments.tiles_offset);
  const SkinnyArguments& layer = arguments.layer;
  const int warp = Uniform(Warp());

  AdmitNextKernel();
  if (!arguments.starts_early) AwaitEarlierKernels();
  const Row<Config> row(arguments, reinterpret_cast<uint4*>(stages + kWarps));
  Ring<Config> ring(arguments, stages[warp], warp);
  const int first_stages = arguments.fills_rings ? kStages : 1;
#pragma unroll 1
  for (int i = 0; i < first_stages; ++i) ring.Fetch();
  AwaitEarlierKernels();

  // Each of the first threads will finish a pair of columns. It fetches what it needs for that
  // beside the row, and puts it aside.
  const auto with_own_pair = [&](auto visit) {
    const uint32_t thread = OpaqueThread();
    const int round = thread / kHalfColumns;
    const int number = thread % kHalfColumns;
    if (round < kMaxRounds && TileOf(round) < layer.tiles)
      visit(tiles[round], number, layer.PairOf<kHalfColumns>(TileOf(round), number));
  };
  PairEpilogue epilogue;
  with_own_pair([&](Tile<Config>&, int, ColumnPair pair) { epilogue.Fetch(layer, 0, pair); });
  row.Prepare();
  with_own_pair(
      [&](Tile<Config>& tile, int number, ColumnPair) { tile.epilogues[number] = epilogue; });

  if (!arguments.fills_rings) ring.Fetch();

  LaneSums<Config> sums;
#pragma unroll 1
  for (Cursor at = ring.oldest(); TileOf(at.round) < layer.tiles; at = ring.oldest()) {
    const LaneSlice<Config> slice = ring.Take();
    ring.Fetch();
    sums.Add(arguments, slice, row.Operand(at.slice));
    if (ring.oldest().round != at.round)
      sums.Publish(tiles[at.round].sums.parts[at.slice % kWarps]);
  }
  __syncthreads();

  with_own_pair([&](const Tile<Config>& tile, int number, ColumnPair pair) {
    const auto total = [&](int i) { return tile.sums.Total(arguments.slices, pair.places[i]); };
    epilogue = tile.epilogues[number];
    epilogue.Write(layer, 0, pair, {total(0), total(1)});
  });
}

bool TablesEndWithWords(const Linear& linear) {
  const auto ends_with_word = [&](const BlockTable& table) {
    if (table.data == nullptr) return true;
    const int64_t last = ((linear.columns - 1) >> table.column_shift) * table.column_stride +
                         (linear.k / linear.block_k - 1) * table.block_stride;
    return (reinterpret_cast<uintptr_t>(table.data) + BytesOf(table.type, last + 1)) % 4 == 0;
  };
  return ends_with_word(linear.weights.scale) && ends_with_word(linear.weights.zero_point) &&
         ends_with_word(linear.up.scale) && ends_with_word(linear.up.zero_point);
}

template <typename Config>
cudaError_t Run(const Linear& linear, const Launch& launch) {
  constexpr int kWarps = Config::kWarps;
  const bool starts_early = launch.dependent && linear.weights_are_constant;
  Arguments arguments = {.layer = SkinnyArguments::Of(linear, kHalfColumns),
                         .starts_early = starts_early,
                         .fills_rings = starts_early && BitsOf(Config::kWeightType) > 4};
  arguments.tables_end_with_words = TablesEndWithWords(linear);
  arguments.scale_bytes = BitsOf(linear.weights.scale.type) / 8;
  arguments.slices = CeilDiv(arguments.layer.column_bytes, kSliceBytes);
  const auto cursor = [&](uint32_t i) {
    return Cursor{i / arguments.slices, i % arguments.slices};
  };
  for (int warp = 0; warp < kWarps; ++warp) arguments.first[warp] = cursor(warp);
  arguments.step = cursor(kWarps);
  arguments.tiles_offset =
      kWarps * sizeof(typename Ring<Config>::Stages) + Row<Config>::Bytes(arguments.slices);

  const int tiles = arguments.layer.tiles;
  const int waves = CeilDiv(tiles, kMaxRounds * launch.multiprocessors);
  const int blocks = std::min(tiles, waves * launch.multiprocessors);
  const int tiles_bytes = CeilDiv(tiles, blocks) * sizeof(Tile<Config>);
  const Grid grid = {.blocks = dim3(blocks),
                     .threads = Config::kThreads,
                     .shared_bytes = arguments.tiles_offset + tiles_bytes,
                     .shared_percent = kAllSharedMemoryPercent};
  return LaunchKernel<Gemv<Config>>(grid, launch, arguments);
}

template <DataType kType, bool kSmallBlocks>
auto* ForInt4(const Linear& linear) {
  return linear.weights.zero_point.data == nullptr
             ? Run<Config<kType, DataType::kInt4, kSmallBlocks>>
             : Run<Config<kType, DataType::kInt4, kSmallBlocks, /*kZeros=*/true>>;
}

template <DataType kType>
auto* ForWeights(const Linear& linear) {
  using enum DataType;
  switch (linear.weight_type) {
    case kInt4:
      return linear.block_k < std::min(linear.k, 2 * kLaneFragments * kFragmentBytes)
                 ? ForInt4<kType, true>(linear)
                 : ForInt4<kType, false>(linear);
    case kFp4E2M1:
      return Run<Config<kType, kFp4E2M1, /*kSmallBlocks=*/true>>;
    case kInt8:
      return Run<Config<kType, kInt8>>;
    case kFp8E4M3:
      return Run<Config<kType, kFp8E4M3>>;
    default:
      return Run<Config<kType, kType>>;
  }
}

}  // namespace
}  // namespace gemv

cudaError_t LaunchGemv(const Linear& linear, const Launch& launch) {
  auto* const run = linear.a.type == DataType::kFloat16
                        ? gemv::ForWeights<DataType::kFloat16>(linear)
                        : gemv::ForWeights<DataType::kBFloat16>(linear);
  return run(linear, launch);
}

}  // namespace kernelwire::cuda::hopper
