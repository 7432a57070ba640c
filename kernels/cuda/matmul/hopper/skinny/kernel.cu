// The kernel for a linear layer with few rows. It is bound by memory, and often by the wait between
// two kernels. docs/matmul-kernels.md explains it.

#include <algorithm>
#include <bit>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/hopper/skinny/config.cuh"
#include "kernels/cuda/matmul/hopper/skinny/epilogue.cuh"
#include "kernels/cuda/matmul/hopper/skinny/mainloop.cuh"

namespace kernelwire::cuda::hopper {
namespace {

// The shapes that measured fastest on an H100. Quantized weights need more registers for each
// fragment.
constexpr TileShape kPlainRow{.one_row = true,
                              .lane_fragments = 2,
                              .lane_columns = 4,
                              .warps_along_k = 8,
                              .warp_sets = 1,
                              .blocks_per_multiprocessor = 2};
constexpr TileShape kQuantizedRow{.one_row = true,
                                  .lane_fragments = 1,
                                  .lane_columns = 4,
                                  .warps_along_k = 4,
                                  .warp_sets = 2,
                                  .blocks_per_multiprocessor = 2};
constexpr TileShape kPlainRows{.one_row = false,
                               .lane_fragments = 2,
                               .lane_columns = 1,
                               .warps_along_k = 16,
                               .warp_sets = 1,
                               .blocks_per_multiprocessor = 2};
constexpr TileShape kQuantizedRows{.one_row = false,
                                   .lane_fragments = 1,
                                   .lane_columns = 2,
                                   .warps_along_k = 16,
                                   .warp_sets = 1,
                                   .blocks_per_multiprocessor = 1};

// Block b takes tiles b, b + gridDim.x and so on.
CUTE_DEVICE int TileOf(int round) { return static_cast<int>(blockIdx.x + round * gridDim.x); }

template <typename Shape>
CUTE_DEVICE void WriteTiles(const SkinnyArguments& arguments,
                            const BlockReduction<Shape>& accumulators, uint32_t rounds) {
  constexpr uint32_t kPairs = Shape::kHalfColumns;
#pragma unroll 1
  for (uint32_t item = threadIdx.x; item < rounds * Shape::kRows * kPairs;
       item += Shape::kThreads) {
    const int pair = item % kPairs;
    const int row = item / kPairs % Shape::kRows;
    const int round = item / kPairs / Shape::kRows;
    if (row >= arguments.linear.rows) continue;
    const TileColumns tile = arguments.ColumnsOf<kPairs>(TileOf(round));
    const int first = tile.paired ? pair : 2 * pair;
    const int second = first + (tile.paired ? kPairs : 1);
    WritePair(arguments, row,
              {.columns = {tile.first[0] + first,
                           tile.paired ? tile.first[1] + pair : tile.first[0] + second},
               .numbers = {accumulators.Total(round, row, first),
                           accumulators.Total(round, row, second)}});
  }
}

template <typename Format, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerMultiprocessor)
    SkinnyLinear(const __grid_constant__ SkinnyArguments arguments) {
  __shared__ BlockReduction<Shape> accumulators;

  // As this kernel's blocks end, the next one's take their places and fetch their first weights.
  AdmitNextKernel();
  if (!arguments.weights_are_constant) AwaitEarlierKernels();
  const Activations<Format, Shape> a(arguments.linear);
  Mainloop<Format, Shape> mainloop(arguments);
  mainloop.BeginTile(TileOf(0));
  mainloop.Fetch(0);
  AwaitEarlierKernels();
  a.Prepare();

  // The next step's weights are on their way before a tile's accumulators are put aside.
  int round = 0;
  for (uint32_t byte = 0; TileOf(round) < arguments.tiles;) {
    mainloop.Add(byte, a);
    byte += mainloop.kStepBytes;
    const bool ends_tile = byte >= arguments.column_bytes;
    if (ends_tile) {
      byte = 0;
      mainloop.BeginTile(TileOf(++round));
    }
    if (TileOf(round) < arguments.tiles) mainloop.Fetch(byte);
    if (ends_tile) accumulators.Keep(round - 1, mainloop);
  }
  __syncthreads();
  WriteTiles<Shape>(arguments, accumulators, round);
}

Half HalfOf(const Weights& weights, DataType type) {
  return {.values = {.data = static_cast<const uint8_t*>(weights.values),
                     .column_stride = static_cast<uint32_t>(BytesOf(type, weights.column_stride))},
          .scales = Table::Of(weights.scale),
          .zero_points = Table::Of(weights.zero_point)};
}

template <typename Format, typename Shape>
cudaError_t LaunchTiles(const Linear& linear, const Launch& launch) {
  const bool gated = linear.up.values != nullptr;
  const auto block_bytes = static_cast<uint32_t>(BytesOf(Format::kWeightType, linear.block_k));
  SkinnyArguments arguments{
      .gated = gated,
      .weights_are_constant = linear.weights_are_constant,
      .tiles = CeilDiv(linear.columns, (gated ? 1 : 2) * Shape::kHalfColumns),
      .last_column = linear.columns - 1,
      .column_bytes = static_cast<int32_t>(BytesOf(Format::kWeightType, linear.k)),
      .split_pairs = linear.rotation.interleaved ? 0 : linear.rotation.pairs,
      .head_pairs = std::max(linear.head_dim / 2, 1),
      .scale_shift = linear.block_k == linear.k ? 31 : std::countr_zero(block_bytes),
      .scale_type = linear.weights.scale.type,
      .linear = linear};
  if (!gated) arguments.linear.up = linear.weights;
  arguments.halves[0] = HalfOf(linear.weights, Format::kWeightType);
  arguments.halves[1] = HalfOf(arguments.linear.up, Format::kWeightType);

  // As few rounds as the resident blocks allow, and then as few blocks as need no more.
  const int resident = launch.multiprocessors * Shape::kBlocksPerMultiprocessor;
  const int rounds = std::min({CeilDiv(arguments.tiles, resident), Shape::kMaxTiles});
  const Grid grid{.blocks = dim3(CeilDiv(arguments.tiles, rounds)),
                  .threads = Shape::kThreads,
                  .shared_bytes = linear.norm.present ? 2 * linear.k : 0};
  return LaunchKernel<SkinnyLinear<Format, Shape>>(grid, launch, arguments);
}

template <DataType kType, DataType kWeightType, Scaling kScaling>
cudaError_t LaunchFormat(const Linear& linear, const Launch& launch) {
  using Format = WeightFormat<kType, kWeightType, kScaling>;
  constexpr bool kQuantized = kWeightType != kType;
  using OneRow = ShapeOf<kQuantized ? kQuantizedRow : kPlainRow>;
  using ManyRows = ShapeOf<kQuantized ? kQuantizedRows : kPlainRows>;
  return linear.rows == 1 ? LaunchTiles<Format, OneRow>(linear, launch)
                          : LaunchTiles<Format, ManyRows>(linear, launch);
}

template <DataType kType>
auto* ChooseLauncher(const Linear& linear) {
  using enum DataType;
  switch (linear.weight_type) {
    case kFp8E4M3:
      return LaunchFormat<kType, kFp8E4M3, Scaling::kAccumulators>;
    case kFp4E2M1:
      return LaunchFormat<kType, kFp4E2M1, Scaling::kWeights>;
    case kInt4:
      return ScalesAccumulators(kInt4, linear.block_k, linear.k)
                 ? LaunchFormat<kType, kInt4, Scaling::kAccumulators>
                 : LaunchFormat<kType, kInt4, Scaling::kWeights>;
    default:
      return LaunchFormat<kType, kType, Scaling::kNone>;
  }
}

}  // namespace

cudaError_t LaunchSkinnyLinear(const Linear& linear, const Launch& launch) {
  auto* const launcher = linear.a.type == DataType::kFloat16
                             ? ChooseLauncher<DataType::kFloat16>(linear)
                             : ChooseLauncher<DataType::kBFloat16>(linear);
  return launcher(linear, launch);
}

}  // namespace kernelwire::cuda::hopper
