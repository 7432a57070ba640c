// The swap-AB kernel: a linear layer whose weights, usually quantized, are wgmma's A operand.
// docs/matmul-kernels.md explains it.

#include <cutlass/arch/reg_reconfig.h>

#include <bit>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/hopper/tensor_map.h"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/epilogue.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/mainloop.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/producer.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/swap_ab.h"

namespace kernelwire::cuda::hopper {
namespace swap_ab {
namespace {

template <typename Config>
CUTE_DEVICE void Consume(const Arguments& arguments, Shared& shared, Share share) {
  if (!arguments.weights_are_constant) AwaitEarlierKernels();
  Mainloop<Config> mainloop(arguments, shared, share);
  ForEachTile(arguments, [&](Corner tile) {
    Accumulator<Config::kRows> accumulators;
    accumulators.Clear();
    if (!share.is_idle) mainloop.Run(WarpColumns(arguments, tile, share), accumulators);
    AwaitEarlierKernels();
    TileEpilogue<Config>(arguments, shared, tile).Run(accumulators);
  });
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    SwapAbLinear(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  AdmitNextKernel();
  const int warp = Uniform(threadIdx.x / kWarpSize);
  const int producer = warp - Config::kConsumerWarps;
  if (producer >= 0) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if (producer < kLoadWarps) {
      LoadWeights<Config>(arguments, shared, producer);
    } else {
      LoadRows<Config>(arguments, shared, producer - kLoadWarps);
    }
  } else {
    Ring::Init<Config::kConsumerWarps>(arguments, shared, warp);
    AwaitRing();
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    Consume<Config>(arguments, shared, Share(arguments, warp, Config::kConsumerWarps));
  }
}

template <typename Config>
cudaError_t Run(const Arguments& arguments, const Grid& grid, const Launch& launch) {
  return LaunchKernel<SwapAbLinear<Config>>(grid, launch, arguments);
}

template <DataType kType, DataType kWeightType>
auto* ForTileRows(int rows) {
  if (rows <= 8) return Run<Config<kType, kWeightType, 8>>;
  if (rows <= 16) return Run<Config<kType, kWeightType, 16>>;
  if (rows <= 32) return Run<Config<kType, kWeightType, 32>>;
  if (rows > 128) return Run<Config<kType, kWeightType, 256>>;
  if (rows > 64) return Run<Config<kType, kWeightType, 128>>;
  return Run<Config<kType, kWeightType, 64>>;
}

template <DataType kType>
auto* ForWeightType(DataType type, int rows) {
  using enum DataType;
  if (type == kType) return ForTileRows<kType, kType>(rows);
  if (type == kInt4) return ForTileRows<kType, kInt4>(rows);
  if (type == kFp4E2M1) return ForTileRows<kType, kFp4E2M1>(rows);
  if (type == kInt8) return ForTileRows<kType, kInt8>(rows);
  return ForTileRows<kType, kFp8E4M3>(rows);
}

Half HalfOf(const Weights& weights, DataType type, int first_column) {
  return {.values = static_cast<const uint8_t*>(weights.values),
          .column_stride = static_cast<uint32_t>(BytesOf(type, weights.column_stride)),
          .first_column = first_column,
          .scales = Table::Of(weights.scale),
          .zero_points = Table::Of(weights.zero_point),
          .bias = weights.bias};
}

// A block with one tile reuses the ring for its partial sums. Others keep room beside it, so that
// the next tile loads during the epilogue.
void LayOutSharedMemory(int step_k, bool has_one_tile, Arguments& arguments) {
  const Tiling tiling = arguments.tiling;
  const Linear& linear = arguments.linear;
  int ring_bytes = sizeof(Shared::memory);
  arguments.chunk_rows = has_one_tile ? tiling.rows : std::min(tiling.rows, kChunkRows);
  if (!has_one_tile) {
    ring_bytes -= arguments.chunk_rows * PartialStride(tiling.rows) * sizeof(float);
    arguments.partials_offset = ring_bytes;
  }
  arguments.stage_bytes =
      static_cast<int32_t>(tiling.rows * BytesOf(linear.a.type, step_k) +
                           tiling.columns() * BytesOf(linear.weight_type, step_k));
  // A stage always goes to the same way, which thus sees every phase of its barrier.
  const int stages = std::min(ring_bytes / arguments.stage_bytes, kMaxStages);
  arguments.stages = std::max(2, std::max(1, stages / tiling.ways()) * tiling.ways());
}

cudaError_t EncodeTensorMaps(int step_k, Arguments& arguments) {
  const Linear& linear = arguments.linear;
  cudaError_t error =
      EncodeTensorMap({.data = linear.a.data,
                       .row_bytes = BytesOf(linear.a.type, linear.k),
                       .axes = {{{linear.rows, BytesOf(linear.a.type, linear.a.stride)}}}},
                      {arguments.tiling.rows}, &arguments.a_map);
  const Box weight_box = {.rows = arguments.tiling.columns() / 2,
                          .bytes = static_cast<int>(BytesOf(linear.weight_type, step_k))};
  for (int i = 0; i < 2 && error == cudaSuccess; ++i) {
    const Half& half = arguments.halves[i];
    error = EncodeTensorMap({.data = half.values,
                             .row_bytes = BytesOf(linear.weight_type, linear.k),
                             .axes = {{{linear.columns, half.column_stride}}}},
                            weight_box, &arguments.weight_maps[i]);
  }
  return error;
}

cudaError_t LaunchBestTiling(const Linear& linear, const Launch& launch) {
  const bool gated = linear.up.values != nullptr;
  const int split_pairs = linear.rotation.interleaved ? 0 : linear.rotation.pairs;
  const bool has_blocks = linear.block_k < linear.k;
  const Product product = {.rows = linear.rows,
                           .columns = linear.columns,
                           .k = linear.k,
                           .weight_type = linear.weight_type,
                           .gated = gated,
                           .has_blocks = has_blocks,
                           .multiprocessors = launch.multiprocessors,
                           .column_multiple = split_pairs != 0 ? linear.head_dim : 1};
  const Tiling tiling = product.BestTiling();
  const int step_k = StepK(linear.weight_type, tiling.rows);
  const int half_columns = tiling.columns() / 2;
  const uint32_t scale_bytes =
      linear.weights.scale.data != nullptr ? BitsOf(linear.weights.scale.type) / 8 : 0;
  Arguments arguments = {
      .tiling = tiling,
      .schedule = {static_cast<int32_t>(linear.rows), linear.columns, tiling.rows,
                   gated ? half_columns : tiling.columns()},
      .tiles = static_cast<int32_t>(product.Tiles(tiling)),
      .has_one_row_of_tiles = linear.rows <= tiling.rows,
      .weights_are_constant = linear.weights_are_constant,
      .ways = tiling.ways(),
      .steps = CeilDiv(linear.k, step_k),
      .split_steps = static_cast<int32_t>(product.Steps(tiling)),
      .halves = {HalfOf(linear.weights, linear.weight_type, 0),
                 gated ? HalfOf(linear.up, linear.weight_type, 0)
                       : HalfOf(linear.weights, linear.weight_type, half_columns)},
      .block_shift = has_blocks ? std::countr_zero<uint32_t>(linear.block_k) : 31,
      .last_block = linear.k / linear.block_k - 1,
      .block_scale_bytes = has_blocks ? scale_bytes : 0,
      .column_scale_bytes = has_blocks ? 0 : scale_bytes,
      .gated = gated,
      .activation = FastActivation(linear.epilogue),
      .split_pairs = split_pairs,
      .head_dim = std::max(linear.head_dim, 1),
      .row_shift = std::bit_width<uint32_t>(tiling.columns() / kPatchColumns - 1),
      .linear = linear};

  const int tiles = arguments.tiles;
  const int workers =
      tiling.is_persistent() ? arguments.schedule.Workers(launch.multiprocessors) : tiles;
  LayOutSharedMemory(step_k, workers == tiles, arguments);
  if (const cudaError_t error = EncodeTensorMaps(step_k, arguments)) return error;
  const Grid grid = {.blocks = dim3(tiling.splits, workers),
                     .threads = (Consumers(tiling.rows) + 1) * kWarpgroupThreads,
                     .shared_bytes = sizeof(Shared),
                     .cluster_blocks = static_cast<unsigned>(tiling.splits),
                     .shared_percent = kAllSharedMemoryPercent};
  auto* const run = linear.a.type == DataType::kFloat16
                        ? ForWeightType<DataType::kFloat16>(linear.weight_type, tiling.rows)
                        : ForWeightType<DataType::kBFloat16>(linear.weight_type, tiling.rows);
  return run(arguments, grid, launch);
}

}  // namespace
}  // namespace swap_ab

cudaError_t LaunchSwapAbLinear(const Linear& linear, const Launch& launch) {
  return swap_ab::LaunchBestTiling(linear, launch);
}

}  // namespace kernelwire::cuda::hopper
