#pragma once

#include <cmath>
#include <numbers>

#include "kernels/common/scalar_math.h"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// The online softmax of a thread's two rows, fed a block of scores at a time.
//
// Probabilities are relative to a reference score, which lags the row's running maximum by up to
// kSlack powers of two. Moving it means rescaling the output, and with the slack it soon stops
// moving (conditional rescaling).
//
// A positive scale is folded into the exponent's one FMA. Unless kPrescaled, scores are raw
// products. Prescaled ones may be too large to multiply at all, as with a mask of -3e38.
template <bool kPrescaled>
class OnlineSoftmax {
 public:
  // How to bring accumulators over the earlier blocks to the new reference.
  struct Rescale {
    bool needed;  // By any lane of the warp.
    float factors[2];
  };

  // Replaces scores by their probabilities. A positive `scale` brings them to Reference's units.
  template <int kColumns>
  CUTE_DEVICE Rescale Update(Accumulator<kColumns>& scores, float scale) {
    float maxima[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      maxima[scores.HalfOf(i)] = fmaxf(maxima[scores.HalfOf(i)], scores[i]);
    }
    bool exceeded = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      maxima[half] = __fmul_rn(maxima[half], scale);
      exceeded |= maxima[half] - references_[half] > kSlack / kUnit || IsHuge(half);
    }
    Rescale rescale{.needed = __any_sync(~0U, exceeded) != 0, .factors = {1, 1}};
    if (rescale.needed) [[unlikely]] {
      Raise(maxima, rescale.factors);
      SubtractHugeReferences(scores, scale);
    }

    const float origins[2] = {Origin(0), Origin(1)};
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores[i] = QuickExp2(fmaf(scores[i], scale * kUnit, -origins[scores.HalfOf(i)]));
      sums_[scores.HalfOf(i)] += scores[i];
    }
    return rescale;
  }

  // Keeps the compiler from putting the additions off, and holding the probabilities until then.
  CUTE_DEVICE void PinSums() { asm volatile("" : "+f"(sums_[0]), "+f"(sums_[1])); }

  // The score that has probability 1: in natural units if kPrescaled, and otherwise in powers of
  // two.
  CUTE_DEVICE float Reference(int half) const { return references_[half]; }
  CUTE_DEVICE static float ToNatural(float reference) {
    return kPrescaled ? reference : reference * std::numbers::ln2_v<float>;
  }

  // The probability of one reference, relative to another.
  CUTE_DEVICE static float Ratio(float reference, float origin) {
    return QuickExp2((reference - origin) * kUnit);
  }

  // The sum of the row's probabilities. Called by a whole warp.
  CUTE_DEVICE float Sum(int half) const {
    const float pair = sums_[half] + __shfl_xor_sync(~0U, sums_[half], 1);
    return pair + __shfl_xor_sync(~0U, pair, 2);
  }

 private:
  static constexpr float kUnit = kPrescaled ? kLog2E : 1;  // Powers of two per unit of a reference.
  static constexpr float kSlack = 8;

  // Whether a reference is too large to fold into the FMA, which would expose the rounding of the
  // product that it came from. So is that of a row with no key yet, to avoid -inf - -inf.
  CUTE_DEVICE bool IsHuge(int half) const {
    return fabsf(references_[half]) > (kPrescaled ? 0x1p10F : 0x1p20F);
  }
  CUTE_DEVICE float Origin(int half) const { return IsHuge(half) ? 0 : references_[half] * kUnit; }

  template <int kColumns>
  CUTE_DEVICE void SubtractHugeReferences(Accumulator<kColumns>& scores, float scale) const {
    const bool huge[2] = {IsHuge(0) && references_[0] != -INFINITY,
                          IsHuge(1) && references_[1] != -INFINITY};
    if (!__any_sync(~0U, huge[0] || huge[1])) [[likely]] {
      return;
    }
    const float inverse = scale == 1 ? 1 : __fdividef(1, scale);
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int half = scores.HalfOf(i);
      if (!huge[half]) continue;
      scores[i] = (__fmul_rn(scores[i], scale) - references_[half]) * inverse;
    }
  }

  // Takes each thread's own maxima: the quad compares them only if a reference has to move.
  CUTE_DEVICE void Raise(const float (&maxima)[2], float (&factors)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float maximum = fmaxf(maxima[half], __shfl_xor_sync(~0U, maxima[half], 1));
      maximum = fmaxf(maximum, __shfl_xor_sync(~0U, maximum, 2));
      // Each row decides for itself, so that its result does not depend on the other rows.
      if (maximum - references_[half] > kSlack / kUnit) {
        factors[half] = Ratio(references_[half], maximum);
        sums_[half] *= factors[half];
        references_[half] = maximum;
      }
    }
  }

  float references_[2] = {-INFINITY, -INFINITY};
  float sums_[2] = {0, 0};  // The sums of probabilities over this thread's columns.
};

}  // namespace kernelwire::cuda::hopper
