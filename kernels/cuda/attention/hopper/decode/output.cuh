#pragma once

// How the many-rows kernel's results become rows of o.

#include <cstdint>

#include "kernels/common/attention/rules.h"
#include "kernels/cuda/attention/hopper/decode/arguments.cuh"
#include "kernels/cuda/attention/hopper/decode/config.cuh"
#include "kernels/cuda/attention/hopper/decode/grid.cuh"
#include "kernels/cuda/attention/hopper/decode/partial_row.cuh"
#include "kernels/cuda/attention/hopper/decode/row_target.cuh"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper {

inline constexpr int kMergeThreads = 1024;

// Where a segment's rows go: to o, or, if other splits have parts of its tile, to scratch.
template <int kHeadDim>
class DecodeOutput {
 public:
  CUTE_DEVICE DecodeOutput(const DecodeArguments& arguments, const Segment& segment)
      : arguments_(arguments), params_(arguments.params), segment_(segment) {}

  // Called by a consumer warp, for each half of its rows.
  CUTE_DEVICE void Write(int half, const DecodeSoftmax& softmax,
                         Accumulator<kHeadDim>& output) const {
    const float2 state = {softmax.Reference(half), softmax.Sum(half)};
    const int row = TileRowOf(half);
    if (row >= segment_.rows) return;
    const auto for_each_pair = [&](auto visit) {
#pragma unroll
      for (int i = 2 * half; i < output.kSize; i += 4) {
        visit(output.ColumnOf(i), float2{output[i], output[i + 1]});
      }
    };
    if (segment_.splits > 1) {
      Row& to = Partials(row)[MyPart()];
      if (Lane() % 4 == 0) to.state = state;
      return for_each_pair([&](int column, float2 pair) {
        *reinterpret_cast<float2*>(to.output + FirstColumn() + column) = pair;
      });
    }
    const FinalRow to = Target(row).Finish(params_, state, Lane() % 4 == 0);
    for_each_pair([&](int column, float2 pair) {
      if (column >= params_.v_head_dim) return;
      *reinterpret_cast<uint32_t*>(to.data + FirstColumn() + column) = to.Encode(pair.x, pair.y);
    });
  }

  // The n splits of a tile each merge an nth of its chunks, in an order that timing cannot change.
  // A thread has the loads of kLoads parts in flight, and neighbouring lanes share a chunk that has
  // more.
  CUTE_DEVICE void MergeShare() const {
    constexpr int kLoads = 4;
    constexpr int kRowChunks = kHeadDim / PartialChunk::kColumns;
    const int parts = segment_.splits;
    const int share = CeilDiv<uint32_t>(segment_.rows * kRowChunks, parts);
    const int end = min(MyPart() * share + share, segment_.rows * kRowChunks);
    const int lane_bits = min(32 - __clz((parts - 1) / kLoads), 5);
    const int lanes = 1 << lane_bits;
    const int lane = threadIdx.x & (lanes - 1);
#pragma unroll 1
    for (int first = MyPart() * share + (Warp() * kWarpSize >> lane_bits); first < end;
         first += kMergeThreads >> lane_bits) {
      const uint32_t chunk = min(first + (Lane() >> lane_bits), end - 1);
      const int row = chunk / kRowChunks;
      const int column = chunk % kRowChunks * PartialChunk::kColumns;
      PartialChunk merged;
#pragma unroll 1
      for (int part = lane * kLoads; part < parts; part += lanes * kLoads) {
        const Row* from = Partials(row) + part;
        PartialChunk loaded[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if (part + i < parts) loaded[i] = from[i].Chunk(column);
        }
        merged.Add(loaded);
      }
#pragma unroll 1
      for (int distance = 1; distance < lanes; distance *= 2) {
        merged.Add({merged.OfLaneAcross(distance)});
      }
      if (lane == 0 && first + (Lane() >> lane_bits) < end) {
        Target(row).Store(params_, column, merged);
      }
    }
  }

 private:
  using Row = PartialRow<kHeadDim>;

  CUTE_DEVICE int MyPart() const { return Split() - segment_.first_split; }

  // Scratch is [tile, row, slot], with two slots per split. A tile that is spread over splits a to
  // b takes slots 2a to a + b, which leaves 2b for the next.
  CUTE_DEVICE Row* Partials(int row) const {
    const int tile = blockIdx.z * gridDim.x + KvHead();
    const int splits = (tile * arguments_.tile_rows + row) * gridDim.y + segment_.first_split;
    return reinterpret_cast<Row*>(arguments_.partials) + splits * kSharedTilesPerSplit;
  }

  CUTE_DEVICE RowTarget Target(int row) const {
    return RowTarget::Of(params_, segment_, PackedRow(arguments_, segment_, row));
  }

  const DecodeArguments& arguments_;
  const AttentionParams& params_;
  const Segment& segment_;
};

// Follows the decode kernel on the same grid, if that has several splits.
template <int kHeadDim>
__global__ void __launch_bounds__(kMergeThreads)
    MergeSplits(const __grid_constant__ DecodeArguments arguments) {
  AdmitNextKernel();
  AwaitEarlierKernels();
  using Segments = Segment[kSharedTilesPerSplit];
  // Shared memory has no constructors.
  __shared__ int32_t words[sizeof(Segments) / sizeof(int32_t)];
  auto& segments = reinterpret_cast<Segments&>(words);
  if (threadIdx.x < kSharedTilesPerSplit) {
    segments[threadIdx.x] = arguments.unmerged[BlockInGrid() * kSharedTilesPerSplit + threadIdx.x];
  }
  __syncthreads();
#pragma unroll 1
  for (const Segment& segment : segments) {
    if (segment.exists()) DecodeOutput<kHeadDim>(arguments, segment).MergeShare();
  }
}

}  // namespace kernelwire::cuda::hopper
