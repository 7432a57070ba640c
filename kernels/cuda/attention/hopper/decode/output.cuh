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

using DecodeSoftmax = OnlineSoftmax</*kPrescaled=*/false>;

// A row of a decode tile: the query heads of a KV head vary fastest, and then the queries.
struct PackedRow {
  CUTE_DEVICE PackedRow(const cutlass::FastDivmod& group, int row) {
    group(query, head, row);
    head += KvHead() * group.divisor;
  }

  int query;
  int head;
};

// A partial row is its unnormalized output, then its reference score and its sum of probabilities.
KW_HOST_DEVICE constexpr int PartialRowFloats(int head_dim) { return head_dim + 4; }

// Writes one segment's result. If its sequence is split, each split leaves partial rows in scratch,
// and the last to finish merges them all, in the order of the splits.
template <DataType kType, int kHeadDim>
class DecodeOutput {
 public:
  // Constructed before the keys arrive, so that little is left to do after the last block.
  CUTE_DEVICE DecodeOutput(const AttentionParams& params, const cutlass::FastDivmod& group,
                           const Segment& segment, float* scratch, uint32_t* counters)
      : params_(params),
        group_(group),
        segment_(segment),
        rows_(params.q_rows * group.divisor),
        my_part_(Split() - segment.FirstSplit()),
        parts_(segment.LastSplit() - segment.FirstSplit() + 1),
        counter_(counters + segment.FirstSplit() * gridDim.x + KvHead()),
        partials_(scratch + KvHead() * rows_ * RowStride() +
                  2 * segment.FirstSplit() * kRowFloats) {}

  // Called by the whole warpgroup.
  CUTE_DEVICE void Write(const DecodeSoftmax& softmax, Accumulator<kHeadDim>& output) const {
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

  // Scratch is [KV head, row, slot], with two slots per split. A sequence that is spread over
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
      const auto [factor, lse] = rules.Finish(DecodeSoftmax::ToNatural(state.x), sum);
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

  // A thread takes four columns of a row, and has the loads of many parts in flight at once.
  CUTE_DEVICE void Merge() const {
    constexpr int kAtOnce = 16;
    constexpr int kThreadsPerRow = kHeadDim / 4;
    const int column = ThreadInWarpgroup() % kThreadsPerRow * 4;
#pragma unroll 1
    for (int row = ThreadInWarpgroup() / kThreadsPerRow; row < rows_;
         row += kWarpgroupThreads / kThreadsPerRow) {
      float2 state = {-INFINITY, 0};
      float4 accumulators = {};
      const float* from = partials_ + row * RowStride();
#pragma unroll 1
      for (int left = parts_; left > 0; left -= kAtOnce) {
        float2 states[kAtOnce];
        float4 parts[kAtOnce];
        float reference = state.x;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i, from += kRowFloats) {
          states[i] = i < left ? __ldcg(reinterpret_cast<const float2*>(from + kHeadDim))
                               : float2{-INFINITY, 0};
          parts[i] = i < left ? __ldcg(reinterpret_cast<const float4*>(from + column)) : float4{};
          reference = fmaxf(reference, states[i].x);
        }
        const float origin = reference == -INFINITY ? 0 : reference;
        const auto weight_of = [&](float score) { return QuickExp2(score - origin); };
        const float kept = weight_of(state.x);
        state = {reference, state.y * kept};
        accumulators = {accumulators.x * kept, accumulators.y * kept, accumulators.z * kept,
                        accumulators.w * kept};
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const float weight = weight_of(states[i].x);
          state.y += weight * states[i].y;
          accumulators = {
              accumulators.x + weight * parts[i].x, accumulators.y + weight * parts[i].y,
              accumulators.z + weight * parts[i].z, accumulators.w + weight * parts[i].w};
        }
      }
      const FinalRow out = Finish(row, state, column);
      out.Write(0, accumulators.x, accumulators.y);
      out.Write(2, accumulators.z, accumulators.w);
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
