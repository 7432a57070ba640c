#pragma once

#include <cutlass/fast_math.h>

#include <cmath>
#include <cstdint>

#include "kernels/common/attention/rules.h"
#include "kernels/common/half_pair.h"
#include "kernels/cuda/attention/hopper/decode/split_kv.cuh"
#include "kernels/cuda/attention/hopper/epilogue.cuh"
#include "kernels/cuda/attention/hopper/online_softmax.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

// A row of a decode tile: the query heads of a KV head vary fastest, and then the queries.
struct PackedRow {
  CUTE_DEVICE PackedRow(const cutlass::FastDivmod& group, int row) {
    group(query, head, FirstRow() + row);
    head += KvHead() * group.divisor;
  }

  int query;
  int head;
};

// A partial row is its unnormalized output, then its reference score and its sum of probabilities.
KW_HOST_DEVICE constexpr int PartialRowFloats(int head_dim) { return head_dim + 4; }

// Writes one segment's result. If its sequence is split, each split leaves partial rows in scratch,
// and the last to finish merges them all, in the order of the splits.
template <DataType kType, int kHeadDim, typename Softmax>
class DecodeOutput {
 public:
  // Constructed before the keys arrive, so that little is left to do after the last block.
  CUTE_DEVICE DecodeOutput(const AttentionParams& params, const cutlass::FastDivmod& group,
                           const Segment& segment, float* scratch, uint32_t* counters)
      : params_(params),
        group_(group),
        segment_(segment),
        rows_(min(params.q_rows * group.divisor - FirstRow(), kDecodeTileRows)),
        my_part_(Split() - segment.FirstSplit()),
        parts_(segment.LastSplit() - segment.FirstSplit() + 1),
        counter_(counters + segment.FirstSplit() * gridDim.x * gridDim.z + Tile()),
        partials_(scratch +
                  Tile() * min(params.q_rows * group.divisor, kDecodeTileRows) * RowStride() +
                  2 * segment.FirstSplit() * kRowFloats) {}

  // Called by the whole warpgroup.
  CUTE_DEVICE void Write(const Softmax& softmax, Accumulator<kHeadDim>& output) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 state = {softmax.Reference(half), softmax.Sum(half)};
      if (RowOf(half) >= rows_) continue;
      if (parts_ == 1) {
        const FinalRow row = Finish(RowOf(half), state, FirstColumn());
#pragma unroll
        for (int i = half * 2; i < output.kSize; i += 4) {
          row.Write(output.ColumnOf(i), output[i], output[i + 1]);
        }
      } else {
        float* row = partials_ + RowOf(half) * RowStride() + my_part_ * kRowFloats + FirstColumn();
        if (FirstColumn() == 0) *reinterpret_cast<float2*>(row + kHeadDim) = state;
#pragma unroll
        for (int i = half * 2; i < output.kSize; i += 4) {
          *reinterpret_cast<float2*>(row + output.ColumnOf(i)) = {output[i], output[i + 1]};
        }
      }
    }
    if (parts_ > 1 && IsLastToArrive()) Merge();
  }

 private:
  static constexpr int kRowFloats = PartialRowFloats(kHeadDim);
  static constexpr int kBarrier = 1;
  static constexpr int kThreadsPerRow = kHeadDim / 4;
  static constexpr int kMergedRows = kWarpgroupThreads / kThreadsPerRow;  // Side by side.

  CUTE_DEVICE static int Tile() { return blockIdx.z * gridDim.x + KvHead(); }

  // Scratch is [tile, row, slot], with two slots per split. A sequence that is spread over
  // splits a to b takes slots 2a to a + b, which leaves 2b for the next.
  CUTE_DEVICE static int RowStride() { return 2 * gridDim.y * kRowFloats; }

  // A row of o from some column on.
  struct FinalRow {
    CUTE_DEVICE void Write(int column, float low, float high) const {
      // An unused row's accumulators may be NaN.
      const uint32_t pair = factor == 0 ? 0 : EncodePair<kType>(low * factor, high * factor);
      if (column < columns) *reinterpret_cast<uint32_t*>(data + column) = pair;
    }

    uint16_t* data;
    int columns;
    float factor;
  };

  // `state` is the row's reference score and its sum of probabilities. Column 0 writes the
  // log-sum-exp.
  CUTE_DEVICE FinalRow Finish(int packed_row, float2 state, int column) const {
    const int batch = segment_.key_blocks.batch;
    const auto [query, head] = PackedRow(group_, packed_row);
    const float sum = query < segment_.sequence.q_len ? state.y : 0;
    FinalRow row{
        static_cast<uint16_t*>(params_.o.data) + params_.o.Offset(batch, query, head) + column,
        params_.v_head_dim - column, PlainFactor(sum)};
    if (!HasPlainFinish(params_)) {
      const ScoreRules<> rules(params_, segment_.sequence, batch, head);
      const auto [factor, lse] = rules.Finish(Softmax::ToNatural(state.x), sum);
      row.factor = factor * rules.v_scale();
      if (column == 0 && params_.lse.present()) {
        static_cast<float*>(params_.lse.data)[params_.lse.Offset(batch, query, head)] = lse;
      }
    }
    return row;
  }

  // Also publishes this warpgroup's partial rows, and lets the last one see the others'.
  CUTE_DEVICE bool IsLastToArrive() const {
    const uint32_t last = parts_ - 1;
    uint32_t arrival = ~0U;
    asm volatile("bar.sync %0, %1;" : : "n"(kBarrier), "n"(kWarpgroupThreads) : "memory");
    if (ThreadInWarpgroup() == 0) {
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(arrival)
                   : "l"(counter_), "r"(last)
                   : "memory");
    }
    uint32_t votes;
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, %2; bar.red.popc.u32 %0, %3, %4, p; }"
                 : "=r"(votes)
                 : "r"(arrival), "r"(last), "n"(kBarrier), "n"(kWarpgroupThreads)
                 : "memory");
    return votes != 0;
  }

  // A thread takes four columns of a row, and has the loads of 16 partial rows in flight at once.
  CUTE_DEVICE void Merge() const {
    // The widest rows leave no registers for the addresses of several.
    if (kHeadDim > 128 || parts_ > 8 || rows_ <= kMergedRows) return Merge<1, 16>();
    parts_ > 4 ? Merge<2, 8>() : Merge<4, 4>();
  }

  // A row's merge so far, for four of its columns.
  struct Merged {
    // Parts that do not exist have a reference of -infinity.
    template <int kParts>
    CUTE_DEVICE void Add(const float2 (&states)[kParts], const float4 (&parts)[kParts]) {
      float reference = state.x;
#pragma unroll
      for (const float2 part : states) reference = fmaxf(reference, part.x);
      const float origin = reference == -INFINITY ? 0 : reference;
      const float kept = Softmax::Ratio(state.x, origin);
      state = {reference, state.y * kept};
      sums = {sums.x * kept, sums.y * kept, sums.z * kept, sums.w * kept};
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        const float weight = Softmax::Ratio(states[i].x, origin);
        state.y += weight * states[i].y;
        sums = {sums.x + weight * parts[i].x, sums.y + weight * parts[i].y,
                sums.z + weight * parts[i].z, sums.w + weight * parts[i].w};
      }
    }

    float2 state = {-INFINITY, 0};
    float4 sums = {};
  };

  template <int kRows, int kParts>
  CUTE_DEVICE void Merge() const {
    const int column = ThreadInWarpgroup() % kThreadsPerRow * 4;
#pragma unroll 1
    for (int top = ThreadInWarpgroup() / kThreadsPerRow; top < rows_; top += kRows * kMergedRows) {
      Merged merged[kRows];
#pragma unroll 1
      for (int first = 0; first < parts_; first += kParts) {
        float2 states[kRows][kParts];
        float4 parts[kRows][kParts];
#pragma unroll
        for (int i = 0; i < kRows * kParts; ++i) {
          const int row = top + i / kParts * kMergedRows;
          const float* from = partials_ + row * RowStride() + (first + i % kParts) * kRowFloats;
          const bool exists = (i < kParts || row < rows_) && first + i % kParts < parts_;
          states[i / kParts][i % kParts] =
              exists ? __ldcg(reinterpret_cast<const float2*>(from + kHeadDim))
                     : float2{-INFINITY, 0};
          parts[i / kParts][i % kParts] =
              exists ? __ldcg(reinterpret_cast<const float4*>(from + column)) : float4{};
        }
#pragma unroll
        for (int i = 0; i < kRows; ++i) merged[i].Add(states[i], parts[i]);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (top + i * kMergedRows >= rows_) break;
        const FinalRow out = Finish(top + i * kMergedRows, merged[i].state, column);
        out.Write(0, merged[i].sums.x, merged[i].sums.y);
        out.Write(2, merged[i].sums.z, merged[i].sums.w);
      }
    }
  }

  const AttentionParams& params_;
  const cutlass::FastDivmod& group_;
  const Segment& segment_;
  int rows_;
  int my_part_;
  int parts_;
  uint32_t* counter_;
  float* partials_;
};

}  // namespace kernelwire::cuda::hopper
