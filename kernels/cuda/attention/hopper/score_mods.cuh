#pragma once

// Softcap, ALiBi and masks on an accumulator of scores. Each feature, and the mask's type, is
// tested once for the block, so that all of a row's loads are in flight together.

#include <cmath>
#include <cstdint>
#include <numbers>

#include "kernels/common/attention/dropout.h"
#include "kernels/common/attention/rules.h"
#include "kernels/common/half_pair.h"
#include "kernels/common/scalar_math.h"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

// What one of a thread's two rows of scores belongs to.
struct QueryRow {
  int query;
  int head;
};

// Replaces each score s by cap * tanh(scale * s / cap). Near 0 that is an odd polynomial, fitted to
// a relative error of 2^-23. It is usually enough for a whole warp, which spares the
// special-function unit that the softmax needs.
template <int kKeys>
CUTE_DEVICE void CapScores(float cap, float scale, Accumulator<kKeys>& scores) {
  constexpr float kNear = 0.6F;
  const float terms[5] = {cap, cap * -0.333325975F, cap * 0.133131166F, cap * -0.0522118027F,
                          cap * 0.0156126265F};
  const auto near = [&](float x) {
    float sum = terms[4];
#pragma unroll
    for (int i = 3; i >= 0; --i) sum = fmaf(sum, x * x, terms[i]);
    return __fmul_rn(x, sum);
  };
  const float ratio = __fdividef(scale, cap);
  constexpr int kAtOnce = 16;
#pragma unroll
  for (int first = 0; first < scores.kSize; first += kAtOnce) {
    float* x = &scores[first];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      x[i] *= ratio;
      largest = fmaxf(largest, fabsf(x[i]));
    }
    if (__all_sync(~0U, largest < kNear)) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) x[i] = near(x[i]);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      asm volatile("" : "+f"(x[i]));  // Or the polynomials would all move ahead of the branch.
      const float power = QuickExp2(x[i] * (2 * std::numbers::log2e_v<float>));
      const float far = fmaf(QuickReciprocal(1 + power), -2 * cap, cap);
      x[i] = fabsf(x[i]) < kNear ? near(x[i]) : far;
    }
  }
}

// Replaces each score s by tanh(ratio * s), whose error is below the rounding of a 16-bit result.
template <int kKeys>
CUTE_DEVICE void QuickTanh(float ratio, Accumulator<kKeys>& scores) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    asm("tanh.approx.f32 %0, %1;" : "=f"(scores[i]) : "f"(scores[i] * ratio));
  }
}

// Adds ALiBi's bias. `distance` is from the block's first key to the warp's first query.
template <int kKeys>
CUTE_DEVICE void AddAlibi(float slope, int distance, Accumulator<kKeys>& scores) {
  const int row = Lane() / 4;
  const auto own = static_cast<float>(distance + row - FirstColumn());
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    scores[i] = fmaf(fabsf(own + static_cast<float>(8 * scores.HalfOf(i) - scores.ColumnOf(i))),
                     -slope, scores[i]);
  }
}

// Clears the probabilities that dropout drops, in `row` and the row 8 below.
template <int kKeys>
CUTE_DEVICE void DropProbabilities(const Dropout& dropout, int row, int key,
                                   Accumulator<kKeys>& probabilities) {
  static_assert(kKeys % Dropout::kGroupKeys == 0);
  __builtin_assume(key % Dropout::kGroupKeys == 0);
#pragma unroll
  for (int first = 0; first < kKeys; first += Dropout::kGroupKeys) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto words = dropout.Draw(row + 8 * half, key + first + FirstColumn());
#pragma unroll
      for (int i = 0; i < Dropout::kDrawKeys; ++i) {
        float& probability = probabilities[first / 2 + i / 2 * 4 + 2 * half + i % 2];
        if (!dropout.KeepsHalf(words[i / 2], i % 2)) probability = 0;
      }
    }
  }
}

class ScoreMods {
 public:
  CUTE_DEVICE ScoreMods(const AttentionParams& params, const Sequence& sequence, int batch,
                        QueryRow upper, QueryRow lower)
      : params_(params), sequence_(sequence), batch_(batch), rows_{upper, lower} {}

  // Asks L1 for the mask of the block that starts at `key`.
  template <int kKeys>
  CUTE_DEVICE void PrefetchMask(int key) const {
    key += Lane() % 4 * (kKeys - 1) / 3;
    if (!params_.mask.present() || key >= sequence_.kv_len) return;
    for (const int half : {0, 1}) {
      const QueryRow row = Row(half);
      if (!IsReal(row)) continue;
      const int64_t index = MaskOffset(row) + key * params_.mask.last_stride;
      const void* address =
          static_cast<const char*>(params_.mask.data) + index * (BitsOf(params_.mask.type) / 8);
      asm volatile("prefetch.global.L1 [%0];" : : "l"(address));
    }
  }

  // Turns the products of the block that starts at `key` into final scores. What becomes of rows
  // and keys past the sequence does not matter.
  template <int kKeys>
  CUTE_DEVICE void Apply(float scale, int key, Accumulator<kKeys>& scores) const {
    scores.Scale(scale, scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = Row(half);
      if (!IsReal(row)) continue;
      const ScoreRules<> rules(params_, sequence_, batch_, row.head);
      const int first_key = key + FirstColumn();
      if (params_.softcap != 0) {
        ForEachPair(scores, half, [&](float& low, float& high, int) {
          low = rules.Cap(low);
          high = rules.Cap(high);
        });
      }
      if (params_.alibi_slopes.present()) {
        ForEachPair(scores, half, [&](float& low, float& high, int column) {
          low = rules.Alibi(low, row.query, first_key + column);
          high = rules.Alibi(high, row.query, first_key + column + 1);
        });
      }
      if (params_.mask.present() && key < sequence_.kv_len) Mask(half, key, scores);
    }
    __syncwarp();
  }

 private:
  // Opaque, or the compiler would keep all that follows from it in registers between blocks.
  CUTE_DEVICE QueryRow Row(int half) const {
    QueryRow row = rows_[half];
    asm volatile("" : "+r"(row.query), "+r"(row.head));
    return row;
  }

  CUTE_DEVICE bool IsReal(QueryRow row) const {
    return row.query >= 0 && row.query < sequence_.q_len;
  }
  CUTE_DEVICE int64_t MaskOffset(QueryRow row) const {
    return params_.mask.Offset(batch_, row.query, row.head);
  }

  // Calls visit(score, next score, column) for the thread's pairs in one row.
  template <int kKeys, typename Visit>
  CUTE_DEVICE static void ForEachPair(Accumulator<kKeys>& scores, int half, Visit visit) {
#pragma unroll
    for (int i = 2 * half; i < scores.kSize; i += 4)
      visit(scores[i], scores[i + 1], scores.ColumnOf(i));
  }

  template <int kKeys>
  CUTE_DEVICE void Mask(int half, int key, Accumulator<kKeys>& scores) const {
    const auto add_halves = [&]<DataType kType>() {
      MaskWith<uint16_t>(half, key, scores, [](float score, uint16_t code) {
        float term, unused;
        DecodePair<kType>(code, term, unused);
        return score + term;
      });
    };
    switch (params_.mask.type) {
      case DataType::kBool:
        return MaskWith<uint8_t>(half, key, scores, [](float score, uint8_t keeps) {
          return keeps != 0 ? score : -INFINITY;
        });
      case DataType::kFloat16:
        return add_halves.template operator()<DataType::kFloat16>();
      case DataType::kBFloat16:
        return add_halves.template operator()<DataType::kBFloat16>();
      default:
        return MaskWith<float>(half, key, scores,
                               [](float score, float term) { return score + term; });
    }
  }

  template <typename Code, int kKeys, typename Combine>
  CUTE_DEVICE void MaskWith(int half, int key, Accumulator<kKeys>& scores, Combine combine) const {
    struct alignas(2 * sizeof(Code)) Pair {
      Code low, high;
    };
    const int64_t stride = params_.mask.last_stride;
    const Code* codes = static_cast<const Code*>(params_.mask.data) + MaskOffset(Row(half));
    const int first_key = key + FirstColumn();
    const auto apply = [&](auto pair_at) {
      ForEachPair(scores, half, [&](float& low, float& high, int column) {
        const Pair pair = pair_at(column);
        low = combine(low, pair.low);
        high = combine(high, pair.high);
      });
    };
    if (stride == 1 && key + kKeys <= sequence_.kv_len &&
        reinterpret_cast<uintptr_t>(codes + first_key) % sizeof(Pair) == 0) {
      return apply(
          [&](int column) { return *reinterpret_cast<const Pair*>(codes + first_key + column); });
    }
    const auto code_at = [&](int column) {
      return codes[min(first_key + column, sequence_.kv_len - 1) * stride];
    };
    apply([&](int column) { return Pair{code_at(column), code_at(column + 1)}; });
  }

  const AttentionParams& params_;
  const Sequence sequence_;
  const int batch_;
  const QueryRow rows_[2];
};

}  // namespace kernelwire::cuda::hopper
