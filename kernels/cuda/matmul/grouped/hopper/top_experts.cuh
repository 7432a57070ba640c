#pragma once

// A warp chooses one token's experts, in the order of kernels/common/rowwise/top_k.h.

#include <cstdint>

#include "kernels/common/scalar_math.h"
#include "kernels/cuda/matmul/grouped/hopper/experts.h"
#include "kernels/cuda/matmul/hopper/numbers.cuh"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda::hopper::grouped {

__device__ __forceinline__ float WarpSum(float sum) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    sum += __shfl_xor_sync(~0U, sum, distance);
  }
  return sum;
}

// Orders floats as unsigned integers, with NaN above all and both zeros equal. No key is 0.
__device__ __forceinline__ uint32_t KeyOf(float logit) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);
  return isnan(logit) ? UINT32_MAX : bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

__device__ __forceinline__ float LogitOf(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & ~(1U << 31) : ~key);
}

struct Choice {
  int expert;
  float weight;
};

// Lane i gets slot i. It starts with the logits of experts i, i + 32 and so on.
template <int kLaneExperts>
__device__ __forceinline__ Choice ChooseExperts(const float (&logits)[kLaneExperts], int experts,
                                                int slots, bool softmax) {
  uint32_t keys[kLaneExperts];
  ForEachIndex<kLaneExperts>(
      [&](int i) { keys[i] = i * kWarpSize + Lane() < experts ? KeyOf(logits[i]) : 0; });
  Choice choice = {.expert = 0, .weight = -INFINITY};
#pragma unroll 1
  for (int slot = 0; slot < slots; ++slot) {
    uint32_t key = keys[0];
    uint32_t expert = Lane();
    ForEachIndex<kLaneExperts>([&](int i) {
      if (keys[i] > key) expert = i * kWarpSize + Lane();
      key = max(key, keys[i]);
    });
    const uint32_t best_key = __reduce_max_sync(~0U, key);
    const uint32_t best = __reduce_min_sync(~0U, key == best_key ? expert : UINT32_MAX);
    ForEachIndex<kLaneExperts>([&](int i) {
      if (best == i * kWarpSize + Lane()) keys[i] = 0;
    });
    if (Lane() == slot) choice = {static_cast<int>(best), LogitOf(best_key)};
  }
  if (!softmax) return choice;

  const float largest = __shfl_sync(~0U, choice.weight, 0);
  const float power = Exp(choice.weight - largest);
  const float sum = WarpSum(power);
  choice.weight = largest == -INFINITY ? 0 : power / sum;
  return choice;
}

// The same, from a token's row of logits in memory.
template <int kLaneExperts>
__device__ __forceinline__ Choice ChooseExperts(const TopExperts& top, int64_t token, int experts,
                                                int slots) {
  uint32_t codes[kLaneExperts];
  ForEachIndex<kLaneExperts>([&](int i) {
    const int expert = min(i * kWarpSize + Lane(), experts - 1);
    codes[i] = FetchCode(top.logits, token * top.logits.stride + expert);
  });
  float logits[kLaneExperts];
  ForEachIndex<kLaneExperts>([&](int i) { logits[i] = Decode(top.logits, codes[i]); });
  return ChooseExperts(logits, experts, slots, top.softmax);
}

}  // namespace kernelwire::cuda::hopper::grouped
