#pragma once

// How the splits of a tile become rows of o.

#include <cstdint>

#include "kernels/common/attention/rules.h"
#include "kernels/cuda/attention/hopper/decode/arguments.cuh"
#include "kernels/cuda/attention/hopper/decode/grid.cuh"
#include "kernels/cuda/attention/hopper/decode/partial_row.cuh"
#include "kernels/cuda/attention/hopper/epilogue.cuh"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper {

// Where a segment's rows go: to o, or, if other splits have parts of its tile, to scratch.
template <int kHeadDim>
class Destination {
 public:
  static constexpr int kRowChunks = kHeadDim / PartialChunk::kColumns;

  CUTE_DEVICE Destination(const DecodeArguments& arguments, const Segment& segment)
      : arguments_(arguments), params_(arguments.params), segment_(segment) {}

  CUTE_DEVICE int parts() const { return segment_.splits; }
  CUTE_DEVICE int my_part() const { return Split() - segment_.first_split; }
  CUTE_DEVICE uint32_t* counter() const {
    return arguments_.counters + segment_.first_split * gridDim.x * gridDim.z + Tile();
  }

  // Scratch is [tile, row, slot], with two slots per split. A tile that is spread over splits a to
  // b takes slots 2a to a + b, which leaves 2b for the next.
  CUTE_DEVICE PartialRow<kHeadDim>* Partials(int row) const {
    const int splits = (Tile() * arguments_.tile_rows + row) * gridDim.y + segment_.first_split;
    return reinterpret_cast<PartialRow<kHeadDim>*>(arguments_.partials) +
           splits * kSharedTilesPerSplit;
  }

  // What this split has of a row.
  CUTE_DEVICE void Write(int row, int column, const PartialChunk& chunk) const {
    parts() == 1 ? Finish(row, column, chunk) : chunk.Write(Partials(row)[my_part()], column);
  }

  // `state` is that of all the row's keys.
  CUTE_DEVICE FinalRow Finish(int packed_row, float2 state, bool writes_lse) const {
    const int batch = segment_.key_blocks.batch;
    const auto [query, head] = PackedRow(arguments_, segment_, packed_row);
    const int token = segment_.sequence.q_begin + query;
    FinalRow row{static_cast<uint16_t*>(params_.o.data) + params_.o.Offset(batch, token, head),
                 PlainFactor(state.y), params_.o.type == DataType::kFloat16};
    if (!HasPlainFinish(params_)) [[unlikely]] {
      const ScoreRules<> rules(params_, segment_.sequence, batch, head);
      const auto [factor, lse] = rules.Finish(DecodeSoftmax::ToNatural(state.x), state.y);
      row.factor = factor * rules.v_scale();
      if (writes_lse && params_.lse.present()) {
        static_cast<float*>(params_.lse.data)[params_.lse.Offset(batch, token, head)] = lse;
      }
    }
    return row;
  }

  CUTE_DEVICE void Finish(int packed_row, int column, const PartialChunk& chunk) const {
    if (column >= params_.v_head_dim) return;
    Finish(packed_row, chunk.state, column == 0).Store(column, chunk.output);
  }

  // Merges the tile's chunks from `begin` to `end` into o, in an order that timing cannot change.
  // Called by the block's first kThreads threads. Each has the loads of kLoads parts in flight, and
  // neighbouring lanes share a chunk that has more. It waits for parts that are marked unwritten.
  template <int kThreads, int kLoads>
  CUTE_DEVICE void Merge(int begin, int end) const {
    const int parts = segment_.splits;
    const int lane_bits = min(32 - __clz((parts - 1) / kLoads), 5);
    const int lanes = 1 << lane_bits;
    const int lane = threadIdx.x & (lanes - 1);
#pragma unroll 1
    for (int first = begin + (Warp() * kWarpSize >> lane_bits); first < end;
         first += kThreads >> lane_bits) {
      const uint32_t chunk = min(first + (Lane() >> lane_bits), end - 1);
      const int row = chunk / kRowChunks;
      const int column = chunk % kRowChunks * PartialChunk::kColumns;
      PartialChunk merged;
#pragma unroll 1
      for (int part = lane * kLoads; part < parts; part += lanes * kLoads) {
        const PartialRow<kHeadDim>* from = Partials(row) + part;
        PartialChunk loaded[kLoads];
        for (uint32_t highest = kUnwritten; highest == kUnwritten;) {
#pragma unroll
          for (int i = 0; i < kLoads; ++i) {
            if (part + i < parts) loaded[i].Load(from[i], column);
          }
          highest = 0;
#pragma unroll
          for (const PartialChunk& one : loaded) {
            highest = max(highest, HighestBits(one.output, __float_as_uint(one.state.y)));
          }
        }
        merged.Add(loaded);
      }
#pragma unroll 1
      for (int distance = 1; distance < lanes; distance *= 2) {
        merged.Add({merged.OfLaneAcross(distance)});
      }
      if (lane == 0 && first + (Lane() >> lane_bits) < end) Finish(row, column, merged);
    }
  }

 private:
  CUTE_DEVICE static int Tile() { return blockIdx.z * gridDim.x + KvHead(); }

  const DecodeArguments& arguments_;
  const AttentionParams& params_;
  const Segment& segment_;
};

inline constexpr int kMergeThreads = 1024;

// Follows the decode kernel, on the same grid, when the partial rows are too many for the last
// split to merge alone. Each thread block merges a share of the tiles that it had a part in.
template <int kHeadDim>
__global__ void __launch_bounds__(kMergeThreads)
    MergeSplits(const __grid_constant__ DecodeArguments arguments) {
  AdmitNextKernel();
  AwaitEarlierKernels();
  using Segments = Segment[kSharedTilesPerSplit];
  __shared__ int32_t
      words[sizeof(Segments) / sizeof(int32_t)];  // Shared memory has no constructors.
  auto& segments = reinterpret_cast<Segments&>(words);
  if (threadIdx.x < kSharedTilesPerSplit) {
    segments[threadIdx.x] = arguments.unmerged[BlockInGrid() * kSharedTilesPerSplit + threadIdx.x];
  }
  __syncthreads();
#pragma unroll 1
  for (const Segment& segment : segments) {
    if (!segment.exists()) continue;
    const Destination<kHeadDim> destination(arguments, segment);
    const uint32_t chunks = segment.rows * destination.kRowChunks;
    const uint32_t share = CeilDiv<uint32_t>(chunks, destination.parts());
    const uint32_t begin = destination.my_part() * share;
    destination.template Merge<kMergeThreads, 4>(begin, min(begin + share, chunks));
  }
}

}  // namespace kernelwire::cuda::hopper
