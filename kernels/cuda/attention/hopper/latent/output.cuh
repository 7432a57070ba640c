#pragma once

// Where a row's result goes, and how the rows of split items are merged.

#include <cstdint>

#include "kernels/common/half_pair.h"
#include "kernels/cuda/attention/hopper/epilogue.cuh"
#include "kernels/cuda/attention/hopper/latent/shared.cuh"
#include "kernels/cuda/attention/hopper/latent/work_list.cuh"
#include "kernels/cuda/attention/split_merge.cuh"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper::latent {

struct RowTarget {
  uint16_t* data = nullptr;  // Null if the row is not written.
  float factor = 0;          // With 0 the row becomes zeros, whatever its accumulators hold.
};

// For a row of this thread block's tile that has seen all its keys.
CUTE_DEVICE RowTarget FinishRow(const Arguments& arguments, const WorkItem& item, int row,
                                SoftmaxState state, bool writes_lse) {
  const AttentionParams& params = arguments.params;
  const PackedRow packed(arguments, item, row);
  if (packed.query >= item.sequence.q_rows) return {};
  uint16_t* data = static_cast<uint16_t*>(params.o.data) + packed.Offset(params.o, item);
  const float sum = packed.query < item.sequence.q_len ? state.sum : 0;
  if (HasPlainFinish(params)) return {data, PlainFactor(sum)};

  const ScoreRules<> rules(params, item.sequence, item.batch, packed.head);
  const auto [factor, lse] = rules.Finish(state.reference, sum);
  if (writes_lse && params.lse.present()) {
    static_cast<float*>(params.lse.data)[packed.Offset(params.lse, item)] = lse;
  }
  return {data, factor * rules.v_scale()};
}

// For one that has seen only the segment's.
CUTE_DEVICE RowTarget SuspendRow(const Arguments& arguments, const Segment& segment, int row,
                                 SoftmaxState state) {
  if (PackedRow(arguments, segment.item, row).query >= segment.item.sequence.q_rows) return {};
  PartialTile& partial = PartialOf(arguments, blockIdx.y, segment.first_block == 0);
  partial.states[row] = state;
  return {partial.rows[row], PlainFactor(state.sum)};
}

template <DataType kType>
CUTE_DEVICE uint32_t Normalize(float low, float high, float factor) {
  return factor == 0 ? 0 : EncodePair<kType>(low * factor, high * factor);
}

// The n splits of an item each merge an nth of its tile, so every thread block reads as much,
// however the items were cut. A thread takes 16 bytes of each half of a row.
template <DataType kType>
CUTE_DEVICE void MergeShare(const Arguments& arguments, const WorkItem& item, int split_size) {
  constexpr int kHalfColumns = kLatentValueHeadDim / 2;
  constexpr int kHalfUnits = kHalfColumns / 8;
  const int first_split = (item.end - item.blocks) / split_size;
  const int parts = (item.end - 1) / split_size - first_split + 1;
  const int units = RowsOfTile(arguments, item) * kHalfUnits;
  const SplitMerge<16> merge(parts, /*least_width=*/max(CeilDiv(units, parts * kWarps), 2));
  AwaitEarlierKernels();
#pragma unroll 1
  for (int first = (Warp() * parts + blockIdx.y - first_split) * merge.width(); first < units;
       first += kWarps * parts * merge.width()) {
    const int row = first / kHalfUnits;
    const int column = (first % kHalfUnits + merge.index()) * 8;
    const auto merged = merge.Run([&](int part) {
      const PartialTile& tile = PartialOf(arguments, first_split + part, part == 0);
      PartialOutput<16> partial{tile.states[row]};
      float* to = partial.columns;
      for (const int half : {0, kHalfColumns}) {
        const uint4 unit = *reinterpret_cast<const uint4*>(&tile.rows[row][half + column]);
        for (const uint32_t pair : {unit.x, unit.y, unit.z, unit.w}) {
          DecodePair<kType>(pair, to[0], to[1]);
          to += 2;
        }
      }
      return partial;
    });
    if (Lane() >= merge.width()) continue;
    const RowTarget target = FinishRow(arguments, item, row, merged.state, column == 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* from = merged.columns + 8 * half;
      const auto pair = [&](int i) {
        return Normalize<kType>(from[i], from[i + 1], target.factor);
      };
      if (const int at = half * kHalfColumns + column; at < arguments.params.v_head_dim) {
        *reinterpret_cast<uint4*>(target.data + at) = {pair(0), pair(2), pair(4), pair(6)};
      }
    }
  }
}

}  // namespace kernelwire::cuda::hopper::latent
