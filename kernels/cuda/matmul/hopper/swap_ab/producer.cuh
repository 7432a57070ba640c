#pragma once

// The producer warpgroup. Weights and the rows of a have a ring each, since a panel of weights
// meets several panels of a, and the weights can load while the kernel before still runs.

#include <cstdint>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/hopper/widen_pair.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"

namespace kernelwire::cuda::hopper::swap_ab {

template <typename Config>
CUTE_DEVICE void LoadRows(const Arguments& arguments, const Work& work,
                          typename Config::Shared& shared) {
  AwaitEarlierKernels();
  typename Pipeline<Config::kRowStages>::Cursor at;
  const int first = work.first_panel * Config::kStepsPerPanel;
#pragma unroll 1
  for (int step = first; step < first + work.panels * Config::kStepsPerPanel; ++step) {
    uint64_t* full = shared.row_pipeline.Acquire(at);
    if (Lane() == 0) {
      Barrier::arrive_and_expect_tx(full, sizeof(typename Config::RowStage));
      shared.rings.rows[at.stage].Load(arguments.a, {.row = work.row, .byte = step * kPanelBytes},
                                       0, full);
    }
    at.Advance();
  }
}

// Scales and zero points have any strides, so a warp gathers them while TMA brings the codes.
// Adjacent lanes take the blocks of one column, which are usually adjacent too.
template <typename Config>
CUTE_DEVICE void GatherFactors(const Arguments& arguments, const Work& work, int panel,
                               typename Config::WeightStage& stage) {
  constexpr int kLoads = 8;  // In flight. They alternate between the halves.
  const int blocks = max(Config::kPanelK >> arguments.block_shift, 2);
  const int load_columns = kWarpSize >> (31 - __clz(blocks));
  const int in_panel = Lane() & (blocks - 1);
  const uint32_t block =
      min((panel * Config::kPanelK >> arguments.block_shift) + in_panel, arguments.last_block);
  const DataType scale_type =
      arguments.scales_by_block() ? arguments.halves[0].weights.scale.type : DataType::kUnset;

#pragma unroll 1
  for (int first = Lane() * load_columns / kWarpSize; first < kHalfColumns;
       first += kLoads / 2 * load_columns) {
    const auto for_each = [&](BlockTable Weights::* member, auto visit) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const Half& half = arguments.halves[i % 2];
        const BlockTable& table = half.weights.*member;
        const uint32_t column = min(work.column + half.first_column + first + i / 2 * load_columns,
                                    arguments.columns - 1);
        visit(i, table.data,
              column * static_cast<uint32_t>(table.column_stride) +
                  block * static_cast<uint32_t>(table.block_stride));
      }
    };
    uint32_t scales[kLoads] = {};
    uint32_t zeros[kLoads] = {};
    if (scale_type == Config::kType) {
      for_each(&Weights::scale, [&](int i, const void* data, uint32_t index) {
        scales[i] = static_cast<const uint16_t*>(data)[index];
      });
    } else if (scale_type != DataType::kUnset) {
      for_each(&Weights::scale, [&](int i, const void* data, uint32_t index) {
        scales[i] = static_cast<const uint8_t*>(data)[index];
      });
    }
    if (Config::kWeightType == DataType::kInt4 &&
        arguments.halves[0].weights.zero_point.data != nullptr) {
      for_each(&Weights::zero_point, [&](int i, const void* data, uint32_t index) {
        zeros[i] = static_cast<const uint8_t*>(data)[index / 2] >> index % 2 * 4;
      });
    }
    if (scale_type != Config::kType) {
      VisitDecoder(scale_type, [&](auto decode) {
#pragma unroll
        for (uint32_t& scale : scales) scale = EncodePair<Config::kType>(decode(scale), 0);
      });
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint32_t column = i % 2 * kHalfColumns + first + i / 2 * load_columns;
      stage.factors[in_panel][column / 16 * 8 + column % 8].columns[column / 8 % 2] = {
          .scale = static_cast<uint16_t>(scales[i]),
          .zero = static_cast<uint16_t>(OffsetInt4<Config::kType>(zeros[i]))};
    }
  }
}

// The warps take the panels in rotation, which hides the latency of their gathers. A stage is full
// after two arrivals: one that announces the codes, and one once the factors are there.
template <typename Config>
CUTE_DEVICE void LoadWeights(const Arguments& arguments, const Work& work, int warp,
                             typename Config::Shared& shared) {
  if (!arguments.weights_are_constant) AwaitEarlierKernels();
#pragma unroll 1
  for (uint32_t index = warp; index < work.panels; index += kWeightWarps) {
    const int panel = work.first_panel + index;
    const int stage = index % Config::kWeightStages;
    uint64_t* full = shared.weight_pipeline.Acquire({stage, index / Config::kWeightStages % 2});
    auto& weights = shared.rings.weights[stage];
    if (Lane() == 0) {
      Barrier::arrive_and_expect_tx(full, sizeof(weights.halves));
      for (const int half : {0, 1}) {
        const Half& from = arguments.halves[half];
        weights.halves[half].Load(
            from.values, {.row = work.column + from.first_column, .byte = panel * kPanelBytes}, 0,
            full);
      }
    }
    if constexpr (Config::kHasBlocks) {
      GatherFactors<Config>(arguments, work, panel, weights);
      __syncwarp();
      if (Lane() == 0) Barrier::arrive(full);
    }
  }
}

}  // namespace kernelwire::cuda::hopper::swap_ab
