#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/arguments.cuh"
#include "kernels/cuda/attention/hopper/decode/partial_row.cuh"
#include "kernels/cuda/attention/hopper/epilogue.cuh"

namespace kernelwire::cuda::hopper {

// Where a row of a tile goes, and what normalizes it. That can be looked up before the row's
// keys, which leaves little to do after them.
struct alignas(8) RowTarget {
  CUTE_DEVICE static RowTarget Of(const AttentionParams& params, const Segment& segment,
                                  PackedRow row) {
    const int batch = segment.key_blocks.batch;
    const int token = segment.sequence.q_begin + row.query;
    RowTarget target{
        static_cast<uint16_t*>(params.o.data) + params.o.Offset(batch, token, row.head), nullptr,
        -INFINITY, 1};
    if (!HasPlainFinish(params)) [[unlikely]] {
      if (params.lse.present()) {
        target.lse =
            static_cast<float*>(params.lse.data) + params.lse.Offset(batch, token, row.head);
      }
      if (params.sinks.present()) target.sink = PerHead(params.sinks, batch, row.head);
      if (params.v_scale.present()) {
        target.v_scale = PerHead(params.v_scale, batch, segment.key_blocks.kv_head);
      }
      target.v_scale *= params.dropout < 1 ? __fdividef(1, 1 - params.dropout) : 0;
    }
    return target;
  }

  // As ScoreRules::Finish. `state` is that of all the row's keys.
  CUTE_DEVICE FinalRow Finish(const AttentionParams& params, float2 state, bool writes_lse) const {
    const bool saw_key = state.y != 0;
    const float reference = fmaxf(state.x, sink);
    const float share = DecodeSoftmax::Ratio(state.x, reference);
    const float sum = state.y * share + DecodeSoftmax::Ratio(sink, reference);
    if (writes_lse && lse != nullptr) {
      const float value = saw_key ? reference + __logf(sum) : -INFINITY;
      asm volatile("st.global.wb.f32 [%0], %1;" : : "l"(lse), "f"(value) : "memory");
    }
    return {o, saw_key ? __fdividef(share * v_scale, sum) : 0, params.o.type == DataType::kFloat16};
  }

  CUTE_DEVICE void Store(const AttentionParams& params, int column,
                         const PartialChunk& chunk) const {
    if (column >= params.v_head_dim) return;
    Finish(params, chunk.state, column == 0).Store(column, chunk.output);
  }

  uint16_t* o;
  float* lse;
  float sink;
  float v_scale;  // With dropout's 1 / (1 - p).
};

}  // namespace kernelwire::cuda::hopper
