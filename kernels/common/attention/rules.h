#pragma once

// What attention means, element by element, for every kernel on every device. Rows and keys count
// from the start of their sequence.

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "base/narrow_float.h"
#include "kernels/common/attention/params.h"

namespace kernelwire {

// Keys from `begin` up to `end`, with 0 <= begin <= end.
struct KeyRange {
  int32_t begin = 0;
  int32_t end = 0;

  KW_HOST_DEVICE bool empty() const { return begin >= end; }
  KW_HOST_DEVICE bool Contains(int32_t key) const { return key >= begin && key < end; }
};

// The keys that some row from `first_row` to `last_row` may see, given the window and kv_len.
KW_HOST_DEVICE KeyRange VisibleKeys(const AttentionParams& params, const Sequence& sequence,
                                    int32_t first_row, int32_t last_row) {
  const auto clamp = [&](int32_t key) {
    return key < 0 ? 0 : (key < sequence.kv_len ? key : sequence.kv_len);
  };
  return {.begin = clamp(sequence.q_position + first_row - params.window_left),
          .end = clamp(sequence.q_position + last_row + params.window_right + 1)};
}

// The same for one row. Neither end decreases as `row` grows. It does not look at q_len.
KW_HOST_DEVICE KeyRange VisibleKeys(const AttentionParams& params, const Sequence& sequence,
                                    int32_t row) {
  return VisibleKeys(params, sequence, row, row);
}

// Where a key's row starts in `cache`, which is params.k or params.v. For key < kv_len.
KW_HOST_DEVICE int64_t KeyOffset(const AttentionParams& params, const AttentionTensor& cache,
                                 const Sequence& sequence, int32_t batch, int32_t kv_head,
                                 int32_t key) {
  if (params.page_table == nullptr) return cache.Offset(batch, sequence.kv_begin + key, kv_head);
  const int32_t page = params.page_table[int64_t{batch} * params.max_pages + key / params.kv_rows];
  return cache.Offset(page, key % params.kv_rows, kv_head);
}

// Whether ScoreRules::Apply changes anything.
KW_HOST_DEVICE bool AltersScores(const AttentionParams& params) {
  return params.softcap != 0 || params.alibi_slopes.present() || params.mask.present();
}

// The score modifiers (scale, softcap, ALiBi, mask) of one query head of one sequence. `params`
// must outlive it. Real is float or double.
//
// A kernel that unrolls over many scores should test each feature once, outside the loop, and call
// Cap, Alibi and Mask in that order.
template <typename Real = float>
class ScoreRules {
 public:
  static constexpr Real kHidden = -std::numeric_limits<Real>::infinity();

  struct RowResult {
    Real factor;  // Turns exp(score - max) into a probability. It includes dropout's 1 / (1 - p).
    Real lse;
  };

  KW_HOST_DEVICE ScoreRules(const AttentionParams& params, const Sequence& sequence, int32_t batch,
                            int32_t head)
      : params_(params), batch_(batch), head_(head), q_position_(sequence.q_position) {}

  // What q x k is multiplied by, k_scale included. It may be zero or negative.
  KW_HOST_DEVICE Real scale() const {
    return static_cast<Real>(params_.scale) * KvScale(params_.k_scale);
  }
  // What the output is multiplied by, besides RowResult::factor.
  KW_HOST_DEVICE Real v_scale() const { return KvScale(params_.v_scale); }

  // The final score, from the scaled one. For row < q_len and key < kv_len.
  KW_HOST_DEVICE Real Apply(Real score, int32_t row, int32_t key) const {
    if (params_.softcap != 0) score = Cap(score);
    if (params_.alibi_slopes.present()) score = Alibi(score, row, key);
    return params_.mask.present() ? Mask(score, row, key) : score;
  }

  KW_HOST_DEVICE Real Cap(Real score) const {
    const auto cap = static_cast<Real>(params_.softcap);
    return cap * std::tanh(score * (1 / cap));
  }

  KW_HOST_DEVICE Real Alibi(Real score, int32_t row, int32_t key) const {
    const auto distance = static_cast<Real>(q_position_ + row - key);
    return score - PerHead(params_.alibi_slopes, head_) * std::abs(distance);
  }

  // Reads the mask, so it is only for row < q_len and key < kv_len. AttentionOperands leaves the
  // mask as bool, float16, bfloat16 or float32, or as float64 for a kernel that computes in it.
  KW_HOST_DEVICE Real Mask(Real score, int32_t row, int32_t key) const {
    const AttentionTensor& mask = params_.mask;
    const int64_t index = mask.Offset(batch_, row, head_) + key * mask.last_stride;
    if (mask.type == DataType::kBool) {
      return static_cast<const uint8_t*>(mask.data)[index] != 0 ? score : kHidden;
    }
    if constexpr (sizeof(Real) == sizeof(double)) {
      if (mask.type == DataType::kFloat64) return score + static_cast<double*>(mask.data)[index];
    }
    if (mask.type == DataType::kFloat32) return score + static_cast<float*>(mask.data)[index];
    const uint16_t code = static_cast<const uint16_t*>(mask.data)[index];
    return score + (mask.type == DataType::kFloat16 ? DecodeFloat16(code)
                                                    : std::bit_cast<float>(uint32_t{code} << 16));
  }

  // Ends a row whose probabilities, before dropout, are exp(score - max) and add up to `sum`. The
  // sink counts toward the log-sum-exp, unless the row saw no key.
  KW_HOST_DEVICE RowResult Finish(Real max, Real sum) const {
    if (sum == 0) return {.factor = 0, .lse = kHidden};
    Real share = 1;
    if (params_.sinks.present()) {
      const Real sink = PerHead(params_.sinks, head_);
      if (sink > max) {
        share = std::exp(max - sink);
        max = sink;
      }
      sum = sum * share + std::exp(sink - max);
    }
    const Real kept = 1 - static_cast<Real>(params_.dropout);
    return {.factor = kept > 0 ? share / (sum * kept) : 0, .lse = max + std::log(sum)};
  }

 private:
  KW_HOST_DEVICE static float DecodeFloat16(uint16_t code) {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
    return value;
#else
    return Float16Format::Decode(code);
#endif
  }

  KW_HOST_DEVICE Real PerHead(const AttentionTensor& values, int32_t head) const {
    return static_cast<const float*>(values.data)[values.Offset(batch_, 0, head)];
  }

  KW_HOST_DEVICE Real KvScale(const AttentionTensor& scales) const {
    return scales.present() ? PerHead(scales, head_ / (params_.q_heads / params_.kv_heads)) : 1;
  }

  const AttentionParams& params_;
  int32_t batch_;
  int32_t head_;
  int32_t q_position_;
};

}  // namespace kernelwire
