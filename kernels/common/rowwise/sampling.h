#pragma once

// Draws a token from each row of logits, without sorting them. See kernels/common/rowwise/rows.h.
//
// The draw is an exponential race (the Gumbel-max trick): each token gets a random exponential
// time, divided by its weight, and the earliest wins. That needs no prefix sum, and does not depend
// on how the threads share the row. Top-k and top-p decide beforehand who may race: see
// shortlist.h. Min-p keeps out the tokens below a weight.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/common/data_fault.h"
#include "kernels/common/philox.h"
#include "kernels/common/rowwise/logit_row.h"
#include "kernels/common/rowwise/reductions.h"
#include "kernels/common/rowwise/rows.h"
#include "kernels/common/rowwise/shortlist.h"
#include "kernels/common/scalar_math.h"

namespace kernelwire {

// An optional input with one number, or with one for each row in order.
class RowSetting {
 public:
  RowSetting() = default;
  // Of a tensor that is contiguous, or has only strides of 0.
  explicit RowSetting(const TensorRef& tensor)
      : data_(tensor.data), type_(tensor.type), stride_(tensor.strides[0] != 0) {}

  // A GPU would otherwise wait for each setting in turn.
  KW_HOST_DEVICE void Prefetch([[maybe_unused]] int64_t row) const {
#ifdef __CUDA_ARCH__
    if (type_ == DataType::kUnset) return;
    const char* address = static_cast<const char*>(data_) + row * stride_ * bits_ / 8;
    asm volatile("prefetch.global.L1 [%0];" : : "l"(address));
#endif
  }

  KW_HOST_DEVICE float Real(int64_t row, float unset) const {
    if (type_ == DataType::kFloat32) return static_cast<const float*>(data_)[row * stride_];
    return type_ == DataType::kUnset ? unset : LoadAnyElement<float>(data_, type_, row * stride_);
  }

  // Of int32 or int64. Unset, it is 0.
  KW_HOST_DEVICE int64_t Integer(int64_t row) const {
    return type_ == DataType::kUnset ? 0 : LoadIndex(data_, type_, row * stride_);
  }

 private:
  const void* data_ = nullptr;
  DataType type_ = DataType::kUnset;
  int stride_ = 0;
  int bits_ = BitsOf(type_);
};

// Each row of logits suits a LogitRow, and is not empty.
struct SampleRows {
  int64_t tasks() const { return RowCount(logits); }
  int64_t length() const { return logits.dim(-1); }

  template <typename ThreadGroup, typename Histogram>
  KW_HOST_DEVICE void Run(const ThreadGroup& group, Histogram& histogram, int64_t row) const {
    [&](const auto&... each) { (each.Prefetch(row), ...); }(temperature, top_k, top_p, min_p, seed,
                                                            offset);
    Shortlist<ThreadGroup> shortlist(group, LogitRow(RowOf(logits, row)));
    const Settings settings = SettingsOf(row);
    Report(group, row, settings,
           settings.valid() ? Choose(histogram, row, settings, shortlist) : 0);
  }

  TensorRef logits;
  RowSetting temperature;
  RowSetting top_k;
  RowSetting top_p;
  RowSetting min_p;
  RowSetting seed;
  RowSetting offset;
  TensorRef tokens;
  // Rows that share a seed draw independently. A row with its own seed draws the same token
  // wherever it is in the batch.
  bool shares_seed = true;
  FaultSink faults;

 private:
  // A token with a lower log weight loses to the best one whatever their times.
  static constexpr float kHopeless = -26;
  // A factor on a bound, which covers rounding.
  static constexpr float kMargin = 1.001F;
  // Top-p adds up weights as integers, of which this is the best token's.
  static constexpr float kUnitWeight = 0x1p31F;

  struct Settings {
    KW_HOST_DEVICE bool valid() const {
      return temperature >= 0 && temperature <= std::numeric_limits<float>::max() && top_k >= 0 &&
             top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1;
    }

    float temperature;
    int64_t top_k;
    float top_p;
    float min_p;
  };

  KW_HOST_DEVICE Settings SettingsOf(int64_t row) const {
    return {.temperature = temperature.Real(row, 0),
            .top_k = top_k.Integer(row),
            .top_p = top_p.Real(row, 1),
            .min_p = min_p.Real(row, 0)};
  }

  template <typename ThreadGroup>
  KW_HOST_DEVICE void Report(const ThreadGroup& group, int64_t row, const Settings& settings,
                             int64_t token) const {
    if (group.rank() != 0) return;
    if (!settings.valid()) faults.Check(IndexKind::kSampling, row, 0, -1);
    const StridedSpan out = RowOf(tokens, row);
    if (out.type == DataType::kInt32)
      return StoreCode(out.data, DataType::kInt32, out.offset, token);
    StoreCode(out.data, DataType::kInt64, out.offset, token);
  }

  template <typename ThreadGroup, typename Histogram>
  KW_HOST_DEVICE int64_t Choose(Histogram& histogram, int64_t row, const Settings& settings,
                                Shortlist<ThreadGroup>& shortlist) const {
    using Token = typename Shortlist<ThreadGroup>::Token;
    const Token best = shortlist.best();
    const float sharpness = 1 / settings.temperature;
    if (!std::isfinite(sharpness) || !std::isfinite(best.value)) return best.index;
    const auto log_weight = [&](float logit) { return (logit - best.value) * sharpness; };
    const auto drop_below = [&](float least_log_weight) {
      shortlist.DropBelow(Max(best.value + least_log_weight * settings.temperature,
                              std::numeric_limits<float>::lowest()));
    };

    drop_below(kHopeless);
    if (settings.top_k > 0 && settings.top_k < logits.dim(-1)) {
      shortlist.KeepBest(histogram, static_cast<uint32_t>(settings.top_k));
    }
    if (settings.top_p < 1) {
      shortlist.Shorten(
          histogram,
          [&](float logit) {
            return static_cast<uint32_t>(std::rint(QuickExp(log_weight(logit)) * kUnitWeight));
          },
          [&](uint64_t total) {
            const double nucleus = std::ceil(static_cast<double>(total) * settings.top_p);
            return std::max<uint64_t>(static_cast<uint64_t>(nucleus), 1);
          });
    }
    const float least_log_weight = Max(std::log(settings.min_p), kHopeless);
    drop_below(kMargin * least_log_weight);

    const Dice dice = {.key = PhiloxKey(seed.Integer(row), offset.Integer(row)),
                       .sequence = shares_seed ? row : 0};
    // The best token is always admitted, and few come near enough to its score to need logarithms.
    Token leader = {-LogTime(Uniform(dice.Of(best.index))), best.index};
    // A time is longer than its uniform number.
    const auto may_lead = [&](uint32_t word, float logit) {
      return Uniform(word) <= kMargin * QuickExp(log_weight(logit) - leader.value);
    };
    shortlist.ForEachFragment([&](uint32_t begin, const Fragment<float>& fragment) {
      const Fragment<uint32_t> words = dice.OfFragment(begin);
      uint32_t least = words[0];
      ForEachIndex([&](int i) { least = std::min(least, words[i]); });
      if (!may_lead(least, LargestOf(fragment))) return;
      uint32_t contenders = 0;
      ForEachIndex([&](int i) { contenders |= may_lead(words[i], fragment[i]) ? 1U << i : 0; });
      ForEachBit(contenders, [&](int i) {
        const float logit = Pick(fragment, i);
        if (log_weight(logit) < least_log_weight || !shortlist.Admits(logit, begin + i)) return;
        const float score = log_weight(logit) - LogTime(Uniform(Pick(words, i)));
        leader = Token::Better(leader, {score, begin + i});
      });
    });
    return shortlist.BestOfGroup(leader).index;
  }

  // A random word for each token of a row.
  struct Dice {
    static constexpr int kWords = 4;

    KW_HOST_DEVICE std::array<uint32_t, kWords> Throw(uint32_t token) const {
      return Philox(key, {token / kWords, static_cast<uint32_t>(sequence),
                          static_cast<uint32_t>(sequence >> 32), 0});
    }

    KW_HOST_DEVICE uint32_t Of(uint32_t token) const {
      return Pick(Throw(token), static_cast<int>(token % kWords));
    }

    KW_HOST_DEVICE Fragment<uint32_t> OfFragment(uint32_t begin) const {
      return std::bit_cast<Fragment<uint32_t>>(std::array{Throw(begin), Throw(begin + kWords)});
    }

    uint64_t key;
    int64_t sequence;
  };

  // Inside (0, 1).
  KW_HOST_DEVICE static float Uniform(uint32_t word) {
    return (static_cast<float>(word) + 0.5F) * 0x1.FFFFFEp-33F;
  }

  // The logarithm of a random time with mean 1. Short times decide the race, so they are the ones
  // that keep their precision.
  KW_HOST_DEVICE static float LogTime(float uniform) {
#ifdef __CUDA_ARCH__
    const float series =
        uniform * Polynomial(uniform, 1.0F / 5, 1.0F / 4, 1.0F / 3, 1.0F / 2, 1.0F);
    return __logf(uniform < 1.0F / 16 ? series : -__logf(1 - uniform));
#else
    return std::log(-std::log1p(-uniform));
#endif
  }
};

}  // namespace kernelwire
