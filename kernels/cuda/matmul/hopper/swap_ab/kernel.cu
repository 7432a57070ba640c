// The swap-AB kernel: a linear layer whose weights, usually quantized, are wgmma's A operand.
// docs/matmul-kernels.md explains it.

#include <cutlass/arch/reg_reconfig.h>

#include <bit>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/hopper/prefetch_arguments.cuh"
#include "kernels/cuda/hopper/tensor_map.h"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/epilogue.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/mainloop.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/producer.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/swap_ab.h"
#include "kernels/cuda/matmul/hopper/swap_ab/tma_epilogue.cuh"

namespace kernelwire::cuda::hopper {
namespace swap_ab {
namespace {

template <typename Config>
CUTE_DEVICE void Consume(const Arguments& arguments, Shared& shared, Share share) {
  if (!arguments.weights_are_constant) AwaitEarlierKernels();
  Mainloop<Config> mainloop(arguments, shared, share);
  constexpr bool kIsTall = Config::kRows >= kStoreRows;
  const bool stores_by_tma = kIsTall && arguments.stores_by_tma;
  if (stores_by_tma && share.is_idle) return;
  ForEachTile(arguments, [&](Corner tile) {
    if constexpr (kIsTall) {
      if (stores_by_tma) TmaEpilogue<Config>(arguments, shared, tile).Prefetch();
      __syncwarp();
    }
    Accumulator<Config::kRows> accumulators;
    accumulators.Clear();
    if (!share.is_idle) mainloop.Run(WarpColumns(arguments, tile, share), accumulators);
    AwaitEarlierKernels();
    if constexpr (kIsTall) {
      if (stores_by_tma) return TmaEpilogue<Config>(arguments, shared, tile).Run(accumulators);
    }
    TileEpilogue<Config>(arguments, shared, tile).Run(accumulators);
  });
  if (stores_by_tma) cute::tma_store_wait<0>();  // Shared memory must outlive TMA's reads.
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
    } else if (producer < kWarpgroupWarps) {
      LoadRows<Config>(arguments, shared, producer - kLoadWarps);
    } else if constexpr (Config::kPermutesRows) {
      PermuteRows<Config>(arguments, shared, producer - kWarpgroupWarps);
    }
    __syncwarp();
    // The consumers still have a ring of stages ahead of them, and then the epilogue reads this.
    if (producer < kWarpgroupWarps) PrefetchArguments(arguments.linear);
  } else {
    Ring::Init<Config::kConsumerWarps>(arguments, shared, warp);
    AwaitRing();
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    Consume<Config>(arguments, shared, Share(arguments, warp));
  }
}

template <typename Config>
cudaError_t Run(const Arguments& arguments, Grid grid, const Launch& launch) {
  grid.threads = Config::kThreads;
  return LaunchKernel<SwapAbLinear<Config>>(grid, launch, arguments);
}

template <DataType kType, DataType kWeightType>
auto* ForTileRows(int rows) {
  if (rows <= 8) return Run<Config<kType, kWeightType, 8>>;
  if (rows <= 16) return Run<Config<kType, kWeightType, 16>>;
  if (rows <= 32) return Run<Config<kType, kWeightType, 32>>;
  if (rows <= 64) return Run<Config<kType, kWeightType, 64>>;
  if constexpr (kWeightType != kType) {
    static_assert(kMaxUnquantizedSwapAbRows == 128);
    if (rows > 192) return Run<Config<kType, kWeightType, 256>>;
    if (rows > 128) return Run<Config<kType, kWeightType, 192>>;
  }
  return Run<Config<kType, kWeightType, 128>>;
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
// the next tile loads during the epilogue, and so does one that stores by TMA.
void LayOutSharedMemory(int step_k, bool has_one_tile, Arguments& arguments) {
  const Tiling tiling = arguments.tiling;
  const Linear& linear = arguments.linear;
  int ring_bytes = sizeof(Shared::memory);
  if (arguments.stores_by_tma) {
    ring_bytes -= tiling.width * tiling.rows * StoreBytes(arguments.gated);
    arguments.epilogue_offset = ring_bytes;
  } else if (!has_one_tile) {
    ring_bytes -= tiling.rows * PartialStride(tiling.rows) * sizeof(float);
    arguments.epilogue_offset = ring_bytes;
  }
  arguments.stage_bytes =
      static_cast<int32_t>(tiling.rows * BytesOf(linear.a.type, step_k) +
                           tiling.columns() * BytesOf(linear.weight_type, step_k));
  // A stage always goes to the same way, and to the same warp that permutes its rows. Those thus
  // see every phase of its barriers.
  const int turns = PermutesRows(linear.weight_type, tiling.rows) ? kWarpgroupWarps : tiling.ways();
  const int stages = std::min(ring_bytes / arguments.stage_bytes, kMaxStages);
  arguments.stages = std::max(2, std::max(1, stages / turns) * turns);
}

cudaError_t EncodeTensorMaps(int step_k, Arguments& arguments) {
  const Linear& linear = arguments.linear;
  const auto encode_rows = [&](const Rows& rows, int32_t length, Box box, CUtensorMap* map) {
    return EncodeTensorMap({.data = rows.data,
                            .row_bytes = BytesOf(rows.type, length),
                            .axes = {{{linear.rows, BytesOf(rows.type, rows.stride)}}}},
                           box, map);
  };
  cudaError_t error = encode_rows(linear.a, linear.k, {arguments.tiling.rows}, &arguments.a_map);
  if (arguments.stores_by_tma) {
    const Box box = {.rows = kStoreRows, .bytes = StoreBytes(arguments.gated)};
    if (error == cudaSuccess) error = encode_rows(linear.c, linear.columns, box, &arguments.c_map);
    if (error == cudaSuccess && linear.residual.data != nullptr)
      error = encode_rows(linear.residual, linear.columns, box, &arguments.residual_map);
  }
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
                           .block_k = has_blocks ? linear.block_k : 0,
                           .has_zero_points = linear.weights.zero_point.data != nullptr,
                           .has_heads = linear.head_dim != 0,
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
      .stores_by_tma = product.StoresByTma(tiling),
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
      product.IsPersistent(tiling) ? arguments.schedule.Workers(launch.multiprocessors) : tiles;
  LayOutSharedMemory(step_k, workers == tiles, arguments);
  if (const cudaError_t error = EncodeTensorMaps(step_k, arguments)) return error;
  const Grid grid = {.blocks = dim3(tiling.splits, workers),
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
