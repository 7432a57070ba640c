#pragma once

// Draws a token from each row of logits, without sorting them. See kernels/common/rowwise/rows.h.
//
// The draw is an exponential race (the Gumbel-max trick): each token gets a random exponential
// time, divided by its weight, and the earliest wins. That needs no prefix sum, and does not depend
// on how the threads share the row. Top-k admits the tokens whose rank reaches a cut-off, which
// bisection finds. Top-p needs no cut-off: if the winner lies outside the nucleus, so does every
// token below it, and those above it race again. That takes 1 + ln(1 / p) races on average.
// Min-p keeps the tokens below a weight out of every race.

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

// The rank of the k-th best token, but at least `low`. `high` is the best token's rank.
template <typename ThreadGroup>
KW_HOST_DEVICE uint64_t KthRank(const ThreadGroup& group, const StridedSpan& logits, uint64_t low,
                                uint64_t high, int64_t k) {
  struct Halves {
    int64_t upper_count;
    uint64_t lowest_upper;
    uint64_t highest_lower;
  };
  const auto merge = [](Halves u, Halves v) {
    return Halves{u.upper_count + v.upper_count, Min(u.lowest_upper, v.lowest_upper),
                  Max(u.highest_lower, v.highest_lower)};
  };
  // Each pass moves an end to a rank that exists, which skips gaps.
  while (low < high) {
    const uint64_t middle = low + (high - low) / 2 + 1;
    const auto add = [&](Halves halves, float logit, int64_t token) {
      const uint64_t rank = TokenRank(logit, token);
      if (rank < middle) {
        halves.highest_lower = Max(halves.highest_lower, rank);
      } else if (rank <= high) {
        ++halves.upper_count;
        halves.lowest_upper = Min(halves.lowest_upper, rank);
      }
      return halves;
    };
    const Halves halves = Fold<float>(group, logits, Halves{0, high, low}, add, merge);
    if (halves.upper_count == k) return halves.lowest_upper;
    if (halves.upper_count > k) {
      low = halves.lowest_upper;
    } else {
      k -= halves.upper_count;
      high = halves.highest_lower;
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
                               .top_p = Setting<float>(top_p, row, 1),
                               .min_p = Setting<float>(min_p, row, 0)};
    const int64_t token = settings.valid() && logits.dim(-1) > 0 ? Choose(group, row, settings) : 0;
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

  template <typename ThreadGroup>
  KW_HOST_DEVICE int64_t Choose(const ThreadGroup& group, int64_t row,
                                const Settings& settings) const {
    const StridedSpan in = RowOf(logits, row);
    const Candidate<float> best = FirstLargest<float>(group, in);
    const float sharpness = 1 / settings.temperature;
    if (!std::isfinite(sharpness) || !std::isfinite(best.value)) return best.index;

    const auto log_weight = [&](float logit) { return (logit - best.value) * sharpness; };
    const auto weight_from = [&](uint64_t low) {
      const auto add = [&](double sum, float logit, int64_t token) {
        return TokenRank(logit, token) < low ? sum : sum + Exp(log_weight(logit));
      };
      return Fold<float>(group, in, 0.0, add, [](double u, double v) { return u + v; });
    };
    const uint64_t key =
        PhiloxKey(Setting<int64_t>(seed, row, 0), Setting<int64_t>(offset, row, 0));
    const int64_t sequence = shares_seed ? row : 0;
    const float least_log_weight = Max(std::log(settings.min_p), kHopeless);
    const auto race_from = [&](uint64_t low) {
      const auto contender = [&](float logit, int64_t token) {
        if (log_weight(logit) < least_log_weight || TokenRank(logit, token) < low) {
          return Candidate<float>::None();
        }
        return Candidate<float>{log_weight(logit) - LogExponential(key, sequence, token), token};
      };
      return BestOf<float>(group, in, contender).index;
    };

    uint64_t low = TokenRank(std::numeric_limits<float>::lowest(), UINT32_MAX);
    if (settings.top_k > 0 && settings.top_k < in.length) {
      low = KthRank(group, in, low, TokenRank(best.value, best.index), settings.top_k);
    }
    const bool has_nucleus = settings.top_p < 1;
    const double nucleus = has_nucleus ? settings.top_p * weight_from(low) : 0;
    while (true) {
      const int64_t winner = race_from(low);
      if (!has_nucleus || winner == best.index || group.stopped()) return winner;
      low = TokenRank(in.Load<float>(winner), winner) + 1;
      if (weight_from(low) < nucleus) return winner;
    }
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
