#pragma once

// Each block leaves its accumulators in shared memory, the right way round. The blocks of a cluster
// then share out the rows, and add up each one's splits in order, so results repeat bit for bit.

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"

namespace kernelwire::cuda::hopper::swap_ab {

// A thread finishes a patch at a time: adjacent columns of a few rows, whose loads overlap.
inline constexpr int kPatchColumns = 4;
inline constexpr int kPatchRows = 4;
using Patch = float[kPatchRows * kPatchColumns];
using PartialRow = float[kPartialColumns];

CUTE_DEVICE void SyncConsumers() { cutlass::arch::NamedBarrier::sync(kConsumerThreads, 0); }

// A patch's place in the tile. Rows past the last repeat it, and are not stored.
struct PatchPlace {
  CUTE_DEVICE int Row(int i) const { return min(top + i * row_step, rows - 1); }
  CUTE_DEVICE bool HasRow(int i) const { return top + i * row_step < rows; }

  int top;
  int row_step;
  int rows;
  int column;
};

CUTE_DEVICE uint2* VectorAt(const Rows& rows, int row, int column) {
  return reinterpret_cast<uint2*>(static_cast<uint16_t*>(rows.data) + row * rows.stride + column);
}

template <DataType kType>
CUTE_DEVICE void AddToRow(uint2 pairs, int row, Patch& patch) {
  float terms[kPatchColumns];
  DecodePair<kType>(pairs.x, terms[0], terms[1]);
  DecodePair<kType>(pairs.y, terms[2], terms[3]);
#pragma unroll
  for (int i = 0; i < kPatchColumns; ++i) patch[row * kPatchColumns + i] += terms[i];
}

// The scales and biases of a thread's columns, in the weights or in `up`.
template <DataType kType>
class Columns {
 public:
  CUTE_DEVICE void Fetch(const Arguments& arguments, const Weights& weights, int column) {
    if (weights.bias.data != nullptr) bias_ = *VectorAt(weights.bias, 0, column);
    if (weights.scale.data == nullptr || arguments.scales_by_block()) return;
    LoadScales(weights.scale, column, scales_);
  }

  // Adds up the splits, in order, and applies the scales and the biases.
  CUTE_DEVICE void Total(const PartialRow* partials, int splits, PatchPlace place, int half,
                         Patch& patch) const {
#pragma unroll
    for (float& x : patch) x = 0;
    const float* first = &partials[0][half * kHalfColumns + place.column];
    const auto load = [&](int split, int row) {
      float4 part = {};
      if (split >= splits || !place.HasRow(row)) return part;
      const float* address = first + place.Row(row) * kPartialColumns;
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w)
                   : "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(address), split)));
      return part;
    };
    // Loads are in flight together across the splits, or if those are few, across the rows.
    const auto add = [&]<int kSplits, int kRows>(int top) {
      float4 parts[kSplits * kRows];
#pragma unroll
      for (int i = 0; i < kSplits * kRows; ++i) parts[i] = load(i / kRows, top + i % kRows);
#pragma unroll
      for (int i = 0; i < kSplits * kRows; ++i) {
        float* row = &patch[(top + i % kRows) * kPatchColumns];
        row[0] += parts[i].x;
        row[1] += parts[i].y;
        row[2] += parts[i].z;
        row[3] += parts[i].w;
      }
    };
    if (splits <= 2) {
      add.template operator()<2, kPatchRows>(0);
    } else {
#pragma unroll
      for (int row = 0; row < kPatchRows; ++row) {
        if (place.HasRow(row)) add.template operator()<kSplits.back(), 1>(row);
      }
    }
#pragma unroll
    for (int row = 0; row < kPatchRows; ++row) {
#pragma unroll
      for (int i = 0; i < kPatchColumns; ++i) patch[row * kPatchColumns + i] *= scales_[i];
      AddToRow<kType>(bias_, row, patch);
    }
  }

 private:
  float scales_[kPatchColumns] = {1, 1, 1, 1};
  uint2 bias_ = {};
};

template <typename Config>
CUTE_DEVICE void Publish(Accumulator<Config::kRows>& accumulators, int half,
                         typename Config::Partials& partials) {
  // They take the place of the rings, which the other warpgroup may still be reading.
  SyncConsumers();
#pragma unroll
  for (int i = 0; i < accumulators.kSize; ++i) {
    const int row = FirstColumn() + accumulators.ColumnOf(i);
    partials[row][half * kHalfColumns + RowOf(accumulators.HalfOf(i))] = accumulators[i];
  }
}

// Called by every consumer thread of the cluster, after Publish.
template <DataType kType>
CUTE_DEVICE void Finish(const Arguments& arguments, const Work& work, int tile_rows,
                        const PartialRow* partials) {
  const bool is_split = arguments.splits > 1;
  const uint32_t row_threads = (arguments.gated ? kHalfColumns : kTileColumns) / kPatchColumns;
  PatchPlace place = {
      .top = static_cast<int>(threadIdx.x / row_threads * arguments.splits + work.split),
      .row_step = static_cast<int>(kConsumerThreads / row_threads * arguments.splits),
      .rows = min(tile_rows, arguments.rows - work.row),
      .column = static_cast<int>(threadIdx.x % row_threads * kPatchColumns)};
  const int column = work.column + place.column;
  if (column >= arguments.columns) place.rows = 0;

  if (is_split) asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  AwaitEarlierKernels();
  Columns<kType> weights;
  Columns<kType> up;
  if (place.HasRow(0)) weights.Fetch(arguments, arguments.halves[0].weights, column);
  if (place.HasRow(0) && arguments.gated) up.Fetch(arguments, arguments.halves[1].weights, column);
  is_split ? cute::cluster_wait() : SyncConsumers();

#pragma unroll 1
  for (; place.HasRow(0); place.top += kPatchRows * place.row_step) {
    uint2 residuals[kPatchRows] = {};
    if (arguments.residual.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        residuals[i] = *VectorAt(arguments.residual, work.row + place.Row(i), column);
      }
    }
    Patch patch;
    weights.Total(partials, arguments.splits, place, 0, patch);
    arguments.activation.ApplyTo(patch);
    if (arguments.gated) {
      Patch factors;
      up.Total(partials, arguments.splits, place, 1, factors);
#pragma unroll
      for (int i = 0; i < kPatchRows * kPatchColumns; ++i) patch[i] *= factors[i];
    }
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      AddToRow<kType>(residuals[i], i, patch);
      const float* row = &patch[i * kPatchColumns];
      if (!place.HasRow(i)) continue;
      *VectorAt(arguments.c, work.row + place.Row(i), column) = {EncodePair<kType>(row[0], row[1]),
                                                                 EncodePair<kType>(row[2], row[3])};
    }
  }
  // A block's shared memory must outlive the others' reads of it.
  if (is_split) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

}  // namespace kernelwire::cuda::hopper::swap_ab
