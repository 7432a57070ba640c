// The kernel for a linear layer with few rows. It is bound by memory, and often by the wait between
// two kernels. docs/matmul-kernels.md explains it.

#include <algorithm>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/hopper/gemv/gemv.h"
#include "kernels/cuda/matmul/hopper/skinny/config.cuh"
#include "kernels/cuda/matmul/hopper/skinny/epilogue.cuh"
#include "kernels/cuda/matmul/hopper/skinny/mainloop.cuh"

namespace kernelwire::cuda::hopper {
namespace {

// The shapes that measured fastest on an H100. Quantized weights need more registers for each
// fragment.
constexpr TileShape kPlain{.lane_fragments = 2, .lane_columns = 1, .blocks_per_multiprocessor = 2};
constexpr TileShape kQuantized{
    .lane_fragments = 1, .lane_columns = 2, .blocks_per_multiprocessor = 1};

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
    const ColumnPair columns = arguments.PairOf<kPairs>(TileOf(round), pair);
    const auto total = [&](int i) { return accumulators.Total(round, row, columns.places[i]); };
    PairEpilogue epilogue;
    epilogue.Fetch(arguments, row, columns);
    epilogue.Write(arguments, row, columns, {total(0), total(1)});
  }
}

template <typename Format, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerMultiprocessor)
    SkinnyLinear(const __grid_constant__ SkinnyArguments arguments) {
  __shared__ BlockReduction<Shape> accumulators;

  // As this kernel's blocks end, the next one's take their places and fetch their first weights.
  AdmitNextKernel();
  if (!arguments.weights_are_constant) AwaitEarlierKernels();
  Mainloop<Format, Shape> mainloop(arguments);
  mainloop.BeginTile(TileOf(0));
  mainloop.Fetch(0);
  AwaitEarlierKernels();

  // The next step's weights are on their way before a tile's accumulators are put aside.
  int round = 0;
  for (uint32_t byte = 0; TileOf(round) < arguments.tiles;) {
    mainloop.Add(byte);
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

template <typename Format, typename Shape>
cudaError_t LaunchTiles(const Linear& linear, const Launch& launch) {
  const auto arguments = SkinnyArguments::Of(linear, Shape::kHalfColumns);
  // As few rounds as the resident blocks allow, and then as few blocks as need no more.
  const int resident = launch.multiprocessors * Shape::kBlocksPerMultiprocessor;
  const int rounds = std::min({CeilDiv(arguments.tiles, resident), Shape::kMaxTiles});
  const Grid grid{.blocks = dim3(CeilDiv(arguments.tiles, rounds)), .threads = Shape::kThreads};
  return LaunchKernel<SkinnyLinear<Format, Shape>>(grid, launch, arguments);
}

template <DataType kType, DataType kWeightType, Scaling kScaling>
cudaError_t LaunchFormat(const Linear& linear, const Launch& launch) {
  using Format = WeightFormat<kType, kWeightType, kScaling>;
  return LaunchTiles<Format, ShapeOf<kWeightType == kType ? kPlain : kQuantized>>(linear, launch);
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
  if (linear.rows == 1 && linear.k <= kMaxGemvK) return LaunchGemv(linear, launch);
  auto* const launcher = linear.a.type == DataType::kFloat16
                             ? ChooseLauncher<DataType::kFloat16>(linear)
                             : ChooseLauncher<DataType::kBFloat16>(linear);
  return launcher(linear, launch);
}

}  // namespace kernelwire::cuda::hopper
