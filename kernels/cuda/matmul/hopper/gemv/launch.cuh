#pragma once

// From a GEMV's sizes to its plan and its grid.

#include <algorithm>
#include <cstdint>
#include <cute/arch/copy_sm90_desc.hpp>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/hopper/gemv/worker.cuh"

namespace kernelwire::cuda::hopper::gemv {

struct Product {
  int tiles;
  int tile_strips = 1;  // A block takes whole tiles.
  Rows a;
  int rows = 1;
  int k;
  int64_t column_stride;  // In bytes.
  RowNorm norm;
  Factors scales;
  Factors zero_points;
  bool starts_early;          // Whether the rings fill before the earlier kernels have ended.
  bool follows_gemv = false;  // Whose blocks, one on each SM, all still run when this one starts.
};

template <typename Format, typename Source>
Grid MakePlan(const Product& product, const Launch& launch, Plan& plan) {
  using Rings = Ring<Format, Source>;
  const int least_blocks = CeilDiv(product.tiles, kMaxStrips / product.tile_strips);
  const int blocks = std::min(RoundUp(least_blocks, launch.multiprocessors), product.tiles);
  plan.block_strips = product.tiles / blocks * product.tile_strips;
  plan.longer_blocks = product.tiles % blocks;
  plan.tile_strips = product.tile_strips;
  plan.column_bytes = BytesOf(Format::kWeightType, product.k);
  plan.steps = CeilDiv(plan.column_bytes, Format::kStepBytes);
  plan.step_reciprocal = CeilDiv(int64_t{1} << 31, int64_t{plan.steps});
  plan.rows = product.rows;
  plan.k = product.k;
  plan.a = product.a;
  plan.norm = product.norm;
  plan.scales = Rings::Scales::LayoutOf(product.scales, plan.column_bytes);
  plan.zero_points = Rings::ZeroPoints::LayoutOf(product.zero_points, plan.column_bytes);
  plan.plain_steps = std::min({std::max<uint32_t>(plan.steps, Format::kStride) - Format::kStride,
                               plan.scales.plain_steps, plan.zero_points.plain_steps});
  plan.stage_bytes = Rings::StageBytes(product.zero_points.type != DataType::kUnset);

  plan.defers_norm = Activations<Format>::CanDefer(product.norm);
  // Each weight is read once, so it should not push anything else out of L2. But where columns
  // start inside a line, two steps share it.
  using Hint = cute::TMA::CacheHintSm90;
  plan.cache_hint = static_cast<uint64_t>(product.column_stride % 128 == 0 ? Hint::EVICT_FIRST
                                                                           : Hint::EVICT_NORMAL);

  // Blocks start wherever there is room, so an SM that came free early would take two of a single
  // wave, and twice as long. So a block takes over half of the shared memory, unless it fits beside
  // such a block of the kernel before.
  constexpr int kExclusiveBytes = kMaxSharedBytes / 2 - 1024;  // With its static memory.
  constexpr int kSharingBytes = kExclusiveBytes - 8 * 1024;
  constexpr int kMostBytes = kMaxSharedBytes - 16 * 1024;
  const int stage_bytes = kWorkerWarps * plan.stage_bytes;
  int bytes = Format::kLeastStages * stage_bytes + Activations<Format>::Bytes(plan);
  const bool is_exclusive =
      blocks <= launch.multiprocessors && !(product.follows_gemv && bytes <= kSharingBytes);
  const int early_bytes = bytes + (kEarlyStages - Format::kLeastStages) * stage_bytes;
  const bool is_deep = is_exclusive && product.starts_early && early_bytes <= kMostBytes;
  plan.stages = is_deep ? kEarlyStages : Format::kLeastStages;
  if (is_deep) bytes = early_bytes;
  plan.ring_vectors = plan.stages * stage_bytes / sizeof(uint4);
  return {.blocks = dim3(blocks),
          .threads = kThreads,
          .shared_bytes = is_exclusive ? std::max(bytes, kExclusiveBytes) : bytes,
          .shared_percent = kAllSharedMemoryPercent};
}

}  // namespace kernelwire::cuda::hopper::gemv
