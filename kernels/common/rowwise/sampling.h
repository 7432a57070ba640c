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

// Each row of logits suits a LogitRow. Each optional input has one element per row.
struct SampleRows {
  int64_t tasks() const { return RowCount(logits); }
  int64_t length() const { return logits.dim(-1); }

  template <typename ThreadGroup, typename Histogram>
  KW_HOST_DEVICE void Run(const ThreadGroup& group, Histogram& histogram, int64_t row) const {
    const Settings settings = {.temperature = Setting<float>(temperature, row, 0),
                               .top_k = Setting<int64_t>(top_k, row, 0),
                               .top_p = Setting<float>(top_p, row, 1),
                               .min_p = Setting<float>(min_p, row, 0)};
    const int64_t token =
        settings.valid() && logits.dim(-1) > 0 ? Choose(group, histogram, row, settings) : 0;
    if (group.rank() != 0) return;
    if (!settings.valid()) faults.Check(IndexKind::kSampling, row, 0, -1);
    RowOf(tokens, row).Store(0, token);
  }

  TensorRef logits;
  TensorRef temperature;
  TensorRef top_k;
  TensorRef top_p;
  TensorRef min_p;
  TensorRef seed;
  TensorRef offset;
  TensorRef tokens;
  // Rows that share a seed draw independently. A row with its own seed draws the same token
  // wherever it is in the batch.
  bool shares_seed = true;
  FaultSink faults;

 private:
  // A token with a lower log weight loses to the best one whatever their times.
  static constexpr float kHopeless = -26;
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

  template <typename Number>
  KW_HOST_DEVICE static Number Setting(const TensorRef& tensor, int64_t row, Number unset) {
    return tensor.present() ? RowOf(tensor, row).Load<Number>(0) : unset;
  }

  template <typename ThreadGroup, typename Histogram>
  KW_HOST_DEVICE int64_t Choose(const ThreadGroup& group, Histogram& histogram, int64_t row,
                                const Settings& settings) const {
    const LogitRow in(RowOf(logits, row));
    const Candidate<float> best = FirstLargest<float>(
        group, in.length(), [&](int64_t begin) { return in.Load(static_cast<uint32_t>(begin)); });
    const float sharpness = 1 / settings.temperature;
    if (!std::isfinite(sharpness) || !std::isfinite(best.value)) return best.index;
    const auto log_weight = [&](float logit) { return (logit - best.value) * sharpness; };

    const float floor =
        Max(best.value + kHopeless * settings.temperature, std::numeric_limits<float>::lowest());
    Shortlist<ThreadGroup> shortlist(group, in, floor, best.value);
    if (settings.top_k > 0 && settings.top_k < in.length()) {
      shortlist.Shorten(
          histogram, [](float) { return 1U; },
          [&](uint64_t count) { return std::min<uint64_t>(settings.top_k, count); });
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

    const uint64_t key =
        PhiloxKey(Setting<int64_t>(seed, row, 0), Setting<int64_t>(offset, row, 0));
    const int64_t sequence = shares_seed ? row : 0;
    const float least_log_weight = Max(std::log(settings.min_p), kHopeless);
    // The best token is always admitted, and few come near enough to its score to need logarithms.
    const Fragment<float> around_best = Uniforms(key, sequence, static_cast<uint32_t>(best.index));
    Candidate<float> leader = {-LogTime(around_best[best.index % kFragmentSize]), best.index};
    shortlist.ForEachFragment([&](uint32_t begin, const Fragment<float>& fragment) {
      if (log_weight(LargestOf(fragment)) < least_log_weight) return;
      const Fragment<float> uniforms = Uniforms(key, sequence, begin);
      ForEachIndex([&](int i) {
        const float handicap = log_weight(fragment[i]);
        // A time is longer than its uniform number. The margin covers rounding.
        if (uniforms[i] > 1.001F * QuickExp(handicap - leader.value)) return;
        if (handicap < least_log_weight || !shortlist.Admits(fragment[i], begin + i)) return;
        leader = Candidate<float>::Better(leader, {handicap - LogTime(uniforms[i]), begin + i});
      });
    });
    return group.Reduce(leader, [](auto u, auto v) { return Candidate<float>::Better(u, v); })
        .index;
  }

  // A random number inside (0, 1) for each token of the fragment that holds `token`. Inlined, its
  // twenty round keys would stay in registers.
  KW_HOST_DEVICE_OUTLINED static Fragment<float> Uniforms(uint64_t key, int64_t sequence,
                                                          uint32_t token) {
    constexpr int kWords = 4;
    constexpr int kCalls = kFragmentSize / kWords;
    Fragment<float> uniforms;
    ForEachIndex<kCalls>([&](int call) {
      const std::array<uint32_t, kWords> words =
          Philox(key, {token / kFragmentSize * kCalls + call, static_cast<uint32_t>(sequence),
                       static_cast<uint32_t>(sequence >> 32), 0});
      ForEachIndex<kWords>([&](int i) {
        uniforms[kWords * call + i] = (static_cast<float>(words[i]) + 0.5F) * 0x1.FFFFFEp-33F;
      });
    });
    return uniforms;
  }

  // The logarithm of a random time with mean 1. Short times decide the race, so they are the ones
  // that keep their precision.
  KW_HOST_DEVICE_OUTLINED static float LogTime(float uniform) {
    return std::log(-std::log1p(-uniform));
  }
};

}  // namespace kernelwire
