#pragma once

// Draws a token from each row of logits, without sorting them. See kernels/common/rowwise/rows.h.
//
// Top-k and top-p both keep the tokens whose rank reaches a cut-off, which bisection finds. The
// draw is then an exponential race (the Gumbel-max trick): each kept token gets a random
// exponential time, divided by its weight, and the earliest wins. That needs no prefix sum, and
// does not depend on how the threads share the row.

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/common/data_fault.h"
#include "kernels/common/philox.h"
#include "kernels/common/rowwise/reductions.h"
#include "kernels/common/rowwise/rows.h"
#include "kernels/common/scalar_math.h"

namespace kernelwire {

// Orders tokens as integers: by logit, and among equals the first is highest. For a logit that is
// not NaN and a token below 2^32.
KW_HOST_DEVICE uint64_t TokenRank(float logit, int64_t token) {
  const auto bits = std::bit_cast<uint32_t>(logit == 0 ? 0.0F : logit);
  const uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | 1U << 31;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(token);
}

// What one pass of the bisection learns.
struct RankSplit {
  double upper_weight;
  uint64_t lowest_upper;
  uint64_t highest_lower;
};

// Looks at the tokens ranked from `low` to `high`. Those from `middle` on are the upper ones.
template <typename ThreadGroup, typename Weigh>
KW_HOST_DEVICE RankSplit SplitRanks(const ThreadGroup& group, const StridedSpan& logits,
                                    uint64_t low, uint64_t middle, uint64_t high, Weigh weigh) {
  const auto add = [&](RankSplit split, float logit, int64_t token) {
    const uint64_t rank = TokenRank(logit, token);
    if (rank < middle) {
      split.highest_lower = Max(split.highest_lower, rank);
    } else if (rank <= high) {
      split.upper_weight += weigh(logit);
      split.lowest_upper = Min(split.lowest_upper, rank);
    }
    return split;
  };
  const auto merge = [](RankSplit u, RankSplit v) {
    return RankSplit{u.upper_weight + v.upper_weight, Min(u.lowest_upper, v.lowest_upper),
                     Max(u.highest_lower, v.highest_lower)};
  };
  return Fold<float>(group, logits, RankSplit{0, high, low}, add, merge);
}

// The rank at which the best tokens first reach a total weight of `target`, but at least `low`.
// `high` is the best token's rank. Each pass moves an end to a rank that exists, which skips gaps.
template <typename ThreadGroup, typename Weigh>
KW_HOST_DEVICE uint64_t CutOffRank(const ThreadGroup& group, const StridedSpan& logits,
                                   uint64_t low, uint64_t high, double target, Weigh weigh) {
  while (low < high) {
    const RankSplit split = SplitRanks(group, logits, low, low + (high - low) / 2 + 1, high, weigh);
    if (split.upper_weight >= target) {
      low = split.lowest_upper;
    } else {
      target -= split.upper_weight;
      high = split.highest_lower;
    }
  }
  return low;
}

// Each optional input has one element per row.
struct SampleRows {
  int64_t tasks() const { return RowCount(logits); }
  int64_t length() const { return logits.dim(-1); }

  template <typename Unused, typename ThreadGroup>
  KW_HOST_DEVICE void Run(const ThreadGroup& group, int64_t row) const {
    const Settings settings = {.temperature = Setting<float>(temperature, row, 0),
                               .top_k = Setting<int64_t>(top_k, row, 0),
                               .top_p = Setting<float>(top_p, row, 1)};
    const int64_t token = settings.valid() && logits.dim(-1) > 0 ? Choose(group, row, settings) : 0;
    if (group.rank() != 0) return;
    if (!settings.valid()) faults.Check(IndexKind::kSampling, row, 0, -1);
    RowOf(tokens, row).Store(0, token);
  }

  TensorRef logits;
  TensorRef temperature;
  TensorRef top_k;
  TensorRef top_p;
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

  struct Settings {
    KW_HOST_DEVICE bool valid() const {
      return temperature >= 0 && temperature <= std::numeric_limits<float>::max() && top_k >= 0 &&
             top_p >= 0 && top_p <= 1;
    }

    float temperature;
    int64_t top_k;
    float top_p;
  };

  template <typename Number>
  KW_HOST_DEVICE static Number Setting(const TensorRef& tensor, int64_t row, Number unset) {
    return tensor.present() ? RowOf(tensor, row).Load<Number>(0) : unset;
  }

  template <typename ThreadGroup>
  KW_HOST_DEVICE int64_t Choose(const ThreadGroup& group, int64_t row,
                                const Settings& settings) const {
    const StridedSpan in = RowOf(logits, row);
    const Candidate<float> best = FirstLargest<float>(group, in);
    const float sharpness = 1 / settings.temperature;
    if (!std::isfinite(sharpness) || !std::isfinite(best.value)) return best.index;

    const auto log_weight = [&](float logit) { return (logit - best.value) * sharpness; };
    const uint64_t high = TokenRank(best.value, best.index);
    uint64_t low = TokenRank(std::numeric_limits<float>::lowest(), UINT32_MAX);
    if (settings.top_k > 0 && settings.top_k < in.length) {
      low = CutOffRank(group, in, low, high, static_cast<double>(settings.top_k),
                       [](float) { return 1.0F; });
    }
    if (settings.top_p < 1) {
      const auto weigh = [&](float logit) { return Exp(log_weight(logit)); };
      const double total = SplitRanks(group, in, low, low, high, weigh).upper_weight;
      low = CutOffRank(group, in, low, high, settings.top_p * total, weigh);
    }

    const uint64_t key =
        PhiloxKey(Setting<int64_t>(seed, row, 0), Setting<int64_t>(offset, row, 0));
    const int64_t sequence = shares_seed ? row : 0;
    return BestOf<float>(group, in,
                         [&](float logit, int64_t token) {
                           if (log_weight(logit) < kHopeless || TokenRank(logit, token) < low)
                             return Candidate<float>::None();
                           return Candidate<float>{
                               log_weight(logit) - LogExponential(key, sequence, token), token};
                         })
        .index;
  }

  // The logarithm of a random time with mean 1. Short times decide the race, so they are the ones
  // that keep their precision.
  KW_HOST_DEVICE_OUTLINED static float LogExponential(uint64_t key, int64_t sequence,
                                                      int64_t token) {
    const uint32_t word =
        Philox(key, {static_cast<uint32_t>(token), static_cast<uint32_t>(sequence),
                     static_cast<uint32_t>(sequence >> 32), 0})[0];
    const float uniform = (static_cast<float>(word) + 0.5F) * 0x1.FFFFFEp-33F;  // Inside (0, 1).
    return std::log(-std::log1p(-uniform));
  }
};

}  // namespace kernelwire
