#pragma once

// Partial results of split keys, and the rows of o that they become.

#include <cmath>
#include <cstdint>

#include "kernels/common/half_pair.h"
#include "kernels/cuda/attention/hopper/online_softmax.cuh"

namespace kernelwire::cuda::hopper {

using DecodeSoftmax = OnlineSoftmax</*kPrescaled=*/true>;

// Four columns of a partial row, which is what a thread merges. It starts without any key.
struct PartialChunk {
  static constexpr int kColumns = 4;

  // Moves to a reference that is not lower. Returns the origin of the weights of further parts.
  CUTE_DEVICE float Rebase(float reference) {
    const float origin = reference == -INFINITY ? 0 : reference;
    const float kept = DecodeSoftmax::Ratio(state.x, origin);
    state = {reference, state.y * kept};
    output = {output.x * kept, output.y * kept, output.z * kept, output.w * kept};
    return origin;
  }

  CUTE_DEVICE void AddOutput(float weight, float4 part) {
    output = {output.x + weight * part.x, output.y + weight * part.y, output.z + weight * part.z,
              output.w + weight * part.w};
  }

  template <int kCount>
  CUTE_DEVICE void Add(const PartialChunk (&parts)[kCount]) {
    float reference = state.x;
#pragma unroll
    for (const PartialChunk& part : parts) reference = fmaxf(reference, part.state.x);
    const float origin = Rebase(reference);
#pragma unroll
    for (const PartialChunk& part : parts) {
      const float weight = DecodeSoftmax::Ratio(part.state.x, origin);
      state.y += weight * part.state.y;
      AddOutput(weight, part.output);
    }
  }

  CUTE_DEVICE PartialChunk OfLaneAcross(int distance) const {
    const auto theirs = [&](float value) { return __shfl_xor_sync(~0U, value, distance); };
    return {{theirs(output.x), theirs(output.y), theirs(output.z), theirs(output.w)},
            {theirs(state.x), theirs(state.y)}};
  }

  float4 output = {};
  float2 state = {-INFINITY, 0};
};

// A row's attention over some of the keys. Its padding staggers rows over shared memory's banks.
template <int kHeadDim>
struct alignas(32) PartialRow {
  CUTE_DEVICE PartialChunk Chunk(int column) const {
    return {*reinterpret_cast<const float4*>(output + column), state};
  }

  float output[kHeadDim];  // Not normalized.
  float2 state;            // The reference score, and the sum of probabilities.
};

// A row of o, and what normalizes it.
struct FinalRow {
  CUTE_DEVICE uint32_t Encode(float low, float high) const {
    const uint32_t as_float16 = EncodePair<DataType::kFloat16>(low * factor, high * factor);
    const uint32_t as_bfloat16 = EncodePair<DataType::kBFloat16>(low * factor, high * factor);
    // The accumulators of a row that saw no key may be NaN.
    return (is_float16 ? as_float16 : as_bfloat16) & (factor == 0 ? 0 : ~0U);
  }

  CUTE_DEVICE void Store(int column, float4 output) const {
    asm volatile("st.global.wb.v2.b32 [%0], {%1, %2};"
                 :
                 : "l"(data + column), "r"(Encode(output.x, output.y)),
                   "r"(Encode(output.z, output.w))
                 : "memory");
  }

  // Half of what Encode gives.
  CUTE_DEVICE void Store(int column, uint16_t code) const {
    asm volatile("st.global.wb.b16 [%0], %1;" : : "l"(data + column), "h"(code) : "memory");
  }

  uint16_t* data;
  float factor;
  bool is_float16;
};

}  // namespace kernelwire::cuda::hopper
