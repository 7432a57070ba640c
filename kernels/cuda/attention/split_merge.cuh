#pragma once

// The second half of split-KV: joins the results that a row got over disjoint ranges of keys.

#include <algorithm>
#include <cmath>

#include "kernels/common/scalar_math.h"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {

// A row's softmax over some keys: exp(score - reference) adds up to `sum`.
struct alignas(8) SoftmaxState {
  float reference = -INFINITY;
  float sum = 0;
};

// Some columns of a row's output.
template <int kColumns>
struct PartialOutput {
  SoftmaxState state;
  float columns[kColumns] = {};
};

// Merges kColumns of a row in each thread. Where there are many parts, several lanes share them, so
// that no thread has a long chain of loads. The order of the sums depends only on the count.
template <int kColumns>
class SplitMerge {
 public:
  KW_HOST_DEVICE explicit SplitMerge(int parts, int least_width = 2) : parts_(parts) {
    while (width() >= 2 * least_width && parts * width() > kWarpSize * kPartsInFlight)
      --log2_width_;
  }

  // How many results a warp makes at once. The lanes that are this far apart share one.
  KW_HOST_DEVICE int width() const { return 1 << log2_width_; }
  // Which of them is this lane's.
  __device__ __forceinline__ int index() const { return Lane() & (width() - 1); }

  // Called by a whole warp. load(part) gives a normalized PartialOutput, whose columns may hold
  // anything if its sum is 0. The result's columns are not normalized.
  template <typename Load>
  __device__ __forceinline__ PartialOutput<kColumns> Run(Load load) const {
    const int sharers = kWarpSize >> log2_width_;
    PartialOutput<kColumns> merged;
#pragma unroll 1
    for (int first = Lane() >> log2_width_; first < parts_; first += kPartsInFlight * sharers) {
      PartialOutput<kColumns> parts[kPartsInFlight];
      float reference = merged.state.reference;
#pragma unroll
      for (int i = 0; i < kPartsInFlight; ++i) {
        parts[i] = load(std::min(first + i * sharers, parts_ - 1));
      }
#pragma unroll
      for (const auto& part : parts) reference = fmaxf(reference, part.state.reference);
      Rebase(merged, reference);
#pragma unroll
      for (int i = 0; i < kPartsInFlight; ++i) {
        if (first + i * sharers < parts_ && parts[i].state.sum != 0) Add(parts[i], merged);
      }
    }
    if (sharers > 1) JoinLanes(merged);
    return merged;
  }

 private:
  static constexpr int kPartsInFlight = 4;

  __device__ __forceinline__ static float Ratio(float reference, float origin) {
    return reference == origin ? 1 : QuickExp(reference - origin);
  }

  __device__ __forceinline__ void Rebase(PartialOutput<kColumns>& merged, float reference) const {
    const float kept = Ratio(merged.state.reference, reference);
    merged.state = {reference, merged.state.sum * kept};
#pragma unroll
    for (float& column : merged.columns) column *= kept;
  }

  __device__ __forceinline__ void Add(const PartialOutput<kColumns>& part,
                                      PartialOutput<kColumns>& merged) const {
    const float weight = part.state.sum * Ratio(part.state.reference, merged.state.reference);
    merged.state.sum += weight;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) merged.columns[c] += weight * part.columns[c];
  }

  __device__ __forceinline__ void JoinLanes(PartialOutput<kColumns>& merged) const {
    float reference = merged.state.reference;
    for (int distance = width(); distance < kWarpSize; distance *= 2) {
      reference = fmaxf(reference, __shfl_xor_sync(~0U, reference, distance));
    }
    Rebase(merged, reference);
#pragma unroll 1
    for (int distance = width(); distance < kWarpSize; distance *= 2) {
      merged.state.sum += __shfl_xor_sync(~0U, merged.state.sum, distance);
#pragma unroll
      for (float& column : merged.columns) column += __shfl_xor_sync(~0U, column, distance);
    }
  }

  int parts_;
  int log2_width_ = 5;
};

}  // namespace kernelwire::cuda
