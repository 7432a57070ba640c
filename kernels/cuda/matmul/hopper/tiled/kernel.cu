// The tiled kernel: persistent blocks, in each of which a producer warp feeds one or two consumer
// warpgroups through a ring in shared memory. The largest run in clusters of two, which take
// different rows past the same weights. docs/matmul-kernels.md explains it.

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/hopper/tensor_map.h"
#include "kernels/cuda/matmul/hopper/tiled/config.cuh"
#include "kernels/cuda/matmul/hopper/tiled/epilogue.cuh"
#include "kernels/cuda/matmul/hopper/tiled/tiled.h"

namespace kernelwire::cuda::hopper {
namespace tiled {
namespace {

template <typename Config>
CUTE_DEVICE int BlockInCluster() {
  return blockIdx.x % Config::kClusterBlocks;
}

// Visits this block's part of each of its cluster's tiles.
template <typename Config, typename Visit>
CUTE_DEVICE void ForEachTile(const MatmulSchedule& schedule, Visit visit) {
  const int clusters = gridDim.x / Config::kClusterBlocks;
#pragma unroll 1
  for (int tile = blockIdx.x / Config::kClusterBlocks; tile < schedule.size(); tile += clusters) {
    const Corner corner = schedule[tile];
    visit(Corner{corner.row + BlockInCluster<Config>() * Config::kBlockRows, corner.column});
  }
}

CUTE_DEVICE int PanelByte(Corner corner, int panel) {
  return corner.column * sizeof(uint16_t) + panel * kPanelBytes;
}

template <typename Config>
class Producer {
  using Stage = Config::Stage;

 public:
  CUTE_DEVICE Producer(const Arguments& arguments, Config::Shared& shared)
      : arguments_(arguments), shared_(shared) {}

  CUTE_DEVICE void Run() {
    if (arguments_.weights_are_constant) LoadWeightsAhead();
    AwaitEarlierKernels();
    AdmitNextKernel();
    ForEachTile<Config>(arguments_.schedule, [&](Corner corner) {
      LoadOperands(corner);
      if (arguments_.has_residual) LoadResidual(corner);
    });
    if constexpr (Config::kClusterBlocks > 1) {
      // The block must outlive the other's last arrivals at its barriers.
      for (int i = 0; i < Config::kStages; ++i, at_.Advance()) shared_.pipeline.Acquire(at_);
    }
  }

 private:
  // Fills the ring with the first tile's weights, while the kernel before still runs.
  CUTE_DEVICE void LoadWeightsAhead() {
    const int column = arguments_.schedule[blockIdx.x / Config::kClusterBlocks].column;
    panels_ahead_ = min(arguments_.k_panels, Config::kStages);
#pragma unroll 1
    for (int panel = 0; panel < panels_ahead_; ++panel) {
      uint64_t* full = shared_.pipeline.Acquire({.stage = panel});
      if (Lane() == 0) LoadWeights(column, panel, shared_.stages[panel], full);
    }
  }

  CUTE_DEVICE void LoadOperands(Corner corner) {
#pragma unroll 1
    for (int panel = 0; panel < arguments_.k_panels; ++panel, at_.Advance()) {
      uint64_t* full = shared_.pipeline.Acquire(at_);
      if (Lane() != 0) continue;
      if (panel >= panels_ahead_)
        LoadWeights(corner.column, panel, shared_.stages[at_.stage], full);
      LoadRows(arguments_.a, {.row = corner.row, .byte = panel * kPanelBytes}, full);
    }
    panels_ahead_ = 0;
  }

  // Also announces the stage's rows.
  CUTE_DEVICE void LoadWeights(int column, int panel, Stage& stage, uint64_t* full) {
    Barrier::arrive_and_expect_tx(full, sizeof(Stage));
    const auto from = [&](int half) {
      return Coordinate{.row = column + arguments_.halves[half].first_column,
                        .byte = panel * kPanelBytes};
    };
    if constexpr (Config::kClusterBlocks > 1) {
      const int half = BlockInCluster<Config>();
      stage.weights.Multicast(arguments_.halves[half].weights, from(half),
                              half * Config::kHalfColumns, full, Config::kClusterBlocks);
    } else {
      for (const int half : {0, 1}) {
        stage.weights.Load(arguments_.halves[half].weights, from(half), half * Config::kHalfColumns,
                           full);
      }
    }
  }

  CUTE_DEVICE void LoadResidual(Corner corner) {
    const int panels = arguments_.schedule.tile_columns() / kPanelColumns;
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel, at_.Advance()) {
      uint64_t* full = shared_.pipeline.Acquire(at_);
      if (Lane() != 0) continue;
      Barrier::arrive_and_expect_tx(full, sizeof(Stage::rows));
      LoadRows(arguments_.residual, {.row = corner.row, .byte = PanelByte(corner, panel)}, full);
    }
  }

  CUTE_DEVICE void LoadRows(const CUtensorMap& map, Coordinate from, uint64_t* full) {
    for (auto& rows : shared_.stages[at_.stage].rows) {
      rows.Load(map, from, 0, full);
      from.row += kWarpgroupRows;
    }
  }

  const Arguments& arguments_;
  Config::Shared& shared_;
  Config::Cursor at_;
  int panels_ahead_ = 0;
};

template <DataType kType, typename Config>
class Consumer {
  using Stage = Config::Stage;
  using Accumulators = Config::Accumulators;

 public:
  CUTE_DEVICE Consumer(const Arguments& arguments, Config::Shared& shared, int warp)
      : arguments_(arguments), shared_(shared), warp_(warp) {}

  CUTE_DEVICE void Run() {
    // It reads only the biases early: its stores follow what the producer brings after its wait.
    if (!arguments_.weights_are_constant) AwaitEarlierKernels();
    ForEachTile<Config>(arguments_.schedule, [&](Corner corner) {
      Accumulators accumulators;
      StartFromBiases<kType>(arguments_, corner.column, accumulators);
      AddProducts(accumulators);
      Finish(corner, accumulators);
    });
    cute::tma_store_wait<0>();  // The store buffers go with the block.
  }

 private:
  // Each product is queued before the one before it is awaited.
  CUTE_DEVICE void AddProducts(Accumulators& accumulators) {
    const auto start_product = [&] {
      Stage& stage = NextStage();
      StartProduct<kType, Major::K>(accumulators, /*accumulate=*/true, OwnRows(stage),
                                    stage.weights);
    };
    accumulators.Pin();
    start_product();
#pragma unroll 1
    for (int panel = 1; panel < arguments_.k_panels; ++panel) {
      start_product();
      cute::warpgroup_wait<1>();
      ReleaseStage();
    }
    AwaitProduct<0>(accumulators);
    ReleaseStage();
  }

  CUTE_DEVICE void Finish(Corner corner, Accumulators& accumulators) {
    constexpr int kPanels = Config::kSumColumns / kPanelColumns;
    constexpr int kHalfPanels = kPanels / 2;
#pragma unroll
    for (int index = 0; index < kPanels; ++index) {
      if (Config::kCanGate && index == kHalfPanels && arguments_.gated) return;
      Panel panel = PanelOf(accumulators, index);
      arguments_.activation.ApplyTo(panel.values);
      if (index < kHalfPanels && arguments_.gated) {
        Multiply(panel, PanelOf(accumulators, kHalfPanels + index));
      }
      if (arguments_.has_residual) {
        Add<kType>(panel, OwnRows(NextStage()));
        cute::tma_store_fence();  // TMA must not overtake those reads.
        __syncwarp();
        ReleaseStage();
      }
      StorePanel<kType>(panel, shared_.store_buffers[warp_][buffer_ ^= 1], arguments_.c,
                        {.row = corner.row + warp_ * kWarpRows, .byte = PanelByte(corner, index)});
    }
  }

  CUTE_DEVICE Stage& NextStage() {
    shared_.pipeline.Wait(next_);
    Stage& stage = shared_.stages[next_.stage];
    next_.Advance();
    return stage;
  }
  CUTE_DEVICE void ReleaseStage() {
    if constexpr (Config::kClusterBlocks > 1) {
      shared_.pipeline.ReleaseToCluster(oldest_, Config::kClusterBlocks);
    } else {
      shared_.pipeline.Release(oldest_);
    }
  }
  CUTE_DEVICE auto& OwnRows(Stage& stage) const { return stage.rows[warp_ / kWarpgroupWarps]; }

  const Arguments& arguments_;
  Config::Shared& shared_;
  const int warp_;
  Config::Cursor next_;
  Config::Cursor oldest_;
  int buffer_ = 0;
};

template <DataType kType, typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerMultiprocessor)
    TiledLinear(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Config::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.pipeline.Init(Config::kClusterBlocks * Config::kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    for (const Half& half : arguments.halves) cute::prefetch_tma_descriptor(&half.weights);
    cute::prefetch_tma_descriptor(&arguments.a);
    cute::prefetch_tma_descriptor(&arguments.c);
    if (arguments.has_residual) cute::prefetch_tma_descriptor(&arguments.residual);
  }
  __syncwarp();
  Config::kClusterBlocks > 1 ? cute::cluster_sync() : __syncthreads();

  const int warp = Uniform(threadIdx.x / 32);
  if (warp < Config::kConsumerWarps) {
    if constexpr (Config::kMovesRegisters)
      cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    Consumer<kType, Config>(arguments, shared, warp).Run();
  } else {
    if constexpr (Config::kMovesRegisters)
      cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if (warp == Config::kConsumerWarps) Producer<Config>(arguments, shared).Run();
  }
}

template <typename Config>
cudaError_t Run(const Linear& linear, const Launch& launch) {
  constexpr int kClusterBlocks = Config::kClusterBlocks;
  constexpr int kHalfColumns = Config::kHalfColumns;
  const bool gated = linear.up.values != nullptr;
  const Weights& second = gated ? linear.up : linear.weights;
  const auto rows = static_cast<int32_t>(linear.rows);
  Arguments arguments{.halves = {{.bias = static_cast<const uint16_t*>(linear.weights.bias.data)},
                                 {.bias = static_cast<const uint16_t*>(second.bias.data),
                                  .first_column = gated ? 0 : kHalfColumns}},
                      .schedule = {rows, linear.columns, kClusterBlocks * Config::kBlockRows,
                                   gated ? kHalfColumns : Config::kSumColumns},
                      .columns = linear.columns,
                      .k_panels = static_cast<int32_t>(CeilDiv(linear.k, kPanelColumns)),
                      .weights_are_constant = linear.weights_are_constant,
                      .gated = gated,
                      .has_residual = linear.residual.data != nullptr,
                      .activation = FastActivation(linear.epilogue)};

  cudaError_t error = cudaSuccess;
  const auto describe = [&](const void* data, int64_t stride, int32_t count, int32_t length,
                            int box_rows, CUtensorMap& map) {
    if (error != cudaSuccess || data == nullptr) return;
    error = EncodeTensorMap({.data = data,
                             .row_bytes = BytesOf(linear.a.type, length),
                             .axes = {{{count, BytesOf(linear.a.type, stride)}}}},
                            {box_rows}, &map);
  };
  describe(linear.a.data, linear.a.stride, rows, linear.k, kWarpgroupRows, arguments.a);
  describe(linear.weights.values, linear.weights.column_stride, linear.columns, linear.k,
           kHalfColumns, arguments.halves[0].weights);
  describe(second.values, second.column_stride, linear.columns, linear.k, kHalfColumns,
           arguments.halves[1].weights);
  describe(linear.residual.data, linear.residual.stride, rows, linear.columns, kWarpgroupRows,
           arguments.residual);
  describe(linear.c.data, linear.c.stride, rows, linear.columns, kWarpRows, arguments.c);
  if (error != cudaSuccess) return error;

  const int clusters = arguments.schedule.Workers(
      launch.multiprocessors * Config::kBlocksPerMultiprocessor / kClusterBlocks);
  Grid grid = GridOf<Config>(clusters * kClusterBlocks, kClusterBlocks);
  grid.shared_percent = kAllSharedMemoryPercent;
  return linear.a.type == DataType::kFloat16
             ? LaunchKernel<TiledLinear<DataType::kFloat16, Config>>(grid, launch, arguments)
             : LaunchKernel<TiledLinear<DataType::kBFloat16, Config>>(grid, launch, arguments);
}

}  // namespace
}  // namespace tiled

cudaError_t LaunchTiledLinear(const Linear& linear, const Launch& launch) {
  using tiled::Config, tiled::Run, tiled::kTiny, tiled::kSmall, tiled::kMedium, tiled::kLarge;
  const tiled::Product product{.rows = linear.rows,
                               .columns = linear.columns,
                               .gated = linear.up.values != nullptr,
                               .multiprocessors = launch.multiprocessors};
  const tiled::Shape shape = product.BestShape();
  if (shape == kTiny) return Run<Config<kTiny>>(linear, launch);
  if (shape == kSmall) return Run<Config<kSmall>>(linear, launch);
  if (shape == kMedium) return Run<Config<kMedium>>(linear, launch);
  return Run<Config<kLarge>>(linear, launch);
}

}  // namespace kernelwire::cuda::hopper
