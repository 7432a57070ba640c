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

// The shapes that measured fastest on an H100. Packed weights need more registers for each piece.
constexpr TileShape kPlainRow{.one_row = true,
                              .lane_pieces = 2,
                              .lane_columns = 4,
                              .depth_warps = 8,
                              .warp_sets = 1,
                              .blocks_per_multiprocessor = 2};
constexpr TileShape kPackedRow{.one_row = true,
                               .lane_pieces = 1,
                               .lane_columns = 4,
                               .depth_warps = 4,
                               .warp_sets = 2,
                               .blocks_per_multiprocessor = 2};
constexpr TileShape kPlainRows{.one_row = false,
                               .lane_pieces = 2,
                               .lane_columns = 1,
                               .depth_warps = 16,
                               .warp_sets = 1,
                               .blocks_per_multiprocessor = 2};
constexpr TileShape kPackedRows{.one_row = false,
                                .lane_pieces = 1,
                                .lane_columns = 2,
                                .depth_warps = 16,
                                .warp_sets = 1,
                                .blocks_per_multiprocessor = 1};

// Block b takes tiles b, b + gridDim.x and so on.
CUTE_DEVICE int TileOf(int round) { return static_cast<int>(blockIdx.x + round * gridDim.x); }

template <typename Shape>
CUTE_DEVICE void WriteTiles(const SkinnyArguments& arguments, const BlockSums<Shape>& sums,
                            uint32_t rounds) {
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
               .numbers = {sums.Total(round, row, first), sums.Total(round, row, second)}});
  }
}

template <typename Format, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerMultiprocessor)
    SkinnyLinear(const __grid_constant__ SkinnyArguments arguments) {
  __shared__ BlockSums<Shape> sums;

  // As this kernel's blocks end, the next one's take their places and fetch their first weights.
  AdmitNextKernel();
  if (!arguments.weights_are_constant) AwaitEarlierKernels();
  const SkinnyRows<Format, Shape> a(arguments.linear);
  Multiplier<Format, Shape> multiplier(arguments);
  multiplier.BeginTile(TileOf(0));
  multiplier.Fetch(0);
  AwaitEarlierKernels();
  a.Prepare();

  // The next step's weights are on their way before a tile's sums are put aside.
  int round = 0;
  for (uint32_t byte = 0; TileOf(round) < arguments.tiles;) {
    multiplier.Add(byte, a);
    byte += multiplier.kStepBytes;
    const bool ends_tile = byte >= arguments.column_bytes;
    if (ends_tile) {
      byte = 0;
      multiplier.BeginTile(TileOf(++round));
    }
    if (TileOf(round) < arguments.tiles) multiplier.Fetch(byte);
    if (ends_tile) sums.Keep(round - 1, multiplier);
  }
  __syncthreads();
  WriteTiles<Shape>(arguments, sums, round);
}

Half HalfOf(const Weights& weights, DataType type) {
  const auto table = [](const void* data, int64_t column_stride, int64_t block_stride) {
    return Table{static_cast<const uint8_t*>(data), static_cast<uint32_t>(column_stride),
                 static_cast<uint32_t>(block_stride)};
  };
  const BlockTable& scale = weights.scale;
  const BlockTable& zero = weights.zero_point;
  const int scale_bytes = BitsOf(scale.type) / 8;
  return {.values = table(weights.values, BytesOf(type, weights.column_stride), 0),
          .scales = table(scale.data, scale_bytes * scale.column_stride,
                          scale_bytes * scale.block_stride),
          .zero_points = table(zero.data, zero.column_stride, zero.block_stride)};
}

template <typename Format, typename Shape>
cudaError_t LaunchTiles(const Linear& linear, const Launch& launch) {
  const bool gated = linear.up.values != nullptr;
  const auto block_bytes = static_cast<uint32_t>(BytesOf(Format::kWeightType, linear.block_depth));
  SkinnyArguments arguments{
      .gated = gated,
      .weights_are_constant = linear.weights_are_constant,
      .tiles = CeilDiv(linear.columns, (gated ? 1 : 2) * Shape::kHalfColumns),
      .last_column = linear.columns - 1,
      .column_bytes = static_cast<int32_t>(BytesOf(Format::kWeightType, linear.depth)),
      .split_pairs = linear.rotation.interleaved ? 0 : linear.rotation.pairs,
      .head_pairs = std::max(linear.head_dim / 2, 1),
      .scale_shift = linear.block_depth == linear.depth ? 31 : std::countr_zero(block_bytes),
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
                  .shared_bytes = linear.norm.present ? 2 * linear.depth : 0};
  return LaunchKernel<SkinnyLinear<Format, Shape>>(grid, launch, arguments);
}

template <DataType kType, DataType kWeightType, Scaling kScaling>
cudaError_t LaunchFormat(const Linear& linear, const Launch& launch) {
  using Format = WeightFormat<kType, kWeightType, kScaling>;
  constexpr bool kPacked = kWeightType != kType;
  using OneRow = ShapeOf<kPacked ? kPackedRow : kPlainRow>;
  using ManyRows = ShapeOf<kPacked ? kPackedRows : kPlainRows>;
  return linear.rows == 1 ? LaunchTiles<Format, OneRow>(linear, launch)
                          : LaunchTiles<Format, ManyRows>(linear, launch);
}

template <DataType kType>
auto* ChooseLauncher(const Linear& linear) {
  using enum DataType;
  switch (linear.weight_type) {
    case kFp8E4M3:
      return LaunchFormat<kType, kFp8E4M3, Scaling::kSums>;
    case kFp4E2M1:
      return LaunchFormat<kType, kFp4E2M1, Scaling::kWeights>;
    case kInt4:
      return ScalesSums(kInt4, linear.block_depth, linear.depth)
                 ? LaunchFormat<kType, kInt4, Scaling::kSums>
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
