#pragma once

// Draws one of a shortlist's tokens in proportion to its weight, in one pass and with no prefix sum
// over the row.
//
// The fragments run an exponential race (the Gumbel-max trick): each gets a random exponential
// time, divided by the weight of its tokens, and the earliest wins. A second random number picks a
// token inside it. The result does not depend on how the threads share the row, and a small change
// in the logits seldom changes it.

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/common/philox.h"
#include "kernels/common/rowwise/shortlist.h"
#include "kernels/common/scalar_math.h"

namespace kernelwire {

// Sums of weights are integers, which add up in any order. A weight is at most 1.
class MassScale {
 public:
  KW_HOST_DEVICE explicit MassScale(uint32_t tokens)
      : unit_(static_cast<float>(uint64_t{1} << (63 - BitWidth(tokens)))) {}

  KW_HOST_DEVICE uint64_t MassOf(float weight) const {
    return static_cast<uint64_t>(weight * unit_);
  }
  KW_HOST_DEVICE float WeightOf(uint64_t mass) const { return static_cast<float>(mass) / unit_; }

 private:
  float unit_;
};

KW_HOST_DEVICE float SumOf(const Fragment<float>& x) {
  return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

// The random numbers of a row: two words for each fragment in each race.
class Dice {
 public:
  KW_HOST_DEVICE Dice(uint64_t seed, uint64_t offset, uint64_t sequence) {
    const auto words =
        Philox(seed, {static_cast<uint32_t>(offset), static_cast<uint32_t>(offset >> 32),
                      static_cast<uint32_t>(sequence), static_cast<uint32_t>(sequence >> 32)});
    key_ = words[0];
    race_ = words[1];
  }

  KW_HOST_DEVICE void NextRace() { ++race_; }

  // Philox2x32-10, which has half the work of the four-word kind.
  KW_HOST_DEVICE std::array<uint32_t, 2> Throw(uint32_t begin) const {
    std::array<uint32_t, 2> counter = {begin, race_};
    ForEachIndex<10>([&](uint32_t round) {
      const uint64_t product = uint64_t{0xD256D193} * counter[0];
      counter = {static_cast<uint32_t>(product >> 32) ^ counter[1] ^ (key_ + round * 0x9E3779B9),
                 static_cast<uint32_t>(product)};
    });
    return counter;
  }

 private:
  uint32_t key_;
  uint32_t race_;
};

// A weight divided by a random time with mean 1. Short times decide the race, so they are the ones
// that keep their precision.
KW_HOST_DEVICE float SpeedOf(float weight, uint32_t word) {
  const float uniform = (static_cast<float>(word) + 0.5F) * 0x1.FFFFFEp-33F;  // Inside (0, 1).
#ifdef __CUDA_ARCH__
  const float series = uniform * Polynomial(uniform, 1.0F / 5, 1.0F / 4, 1.0F / 3, 1.0F / 2, 1.0F);
  return __fdividef(weight, uniform < 1.0F / 16 ? series : -__logf(1 - uniform));
#else
  return weight / -std::log1p(-uniform);
#endif
}

// The winner, and the mass of all that raced. Every member must call it.
template <typename Group, typename Weight>
KW_HOST_DEVICE Tally Race(const Shortlist<Group>& shortlist, const Dice& dice,
                          const MassScale& scale, Weight weight) {
  Tally own;
  shortlist.ForEachFragment([&](uint32_t begin, const Fragment<float>& logits) {
    const float sum = SumOf(shortlist.WhereAdmitted(begin, logits, weight));
    const auto speed = std::bit_cast<uint32_t>(SpeedOf(sum, dice.Throw(begin)[0]));
    own.key = std::max(own.key, Tally::Key(speed, begin));
    own.mass += scale.MassOf(sum);
  });
  if (own.key != 0) {
    const auto speed = static_cast<uint32_t>(own.key >> 32);
    const uint32_t begin = own.winner().index;
    const Fragment<float> logits = shortlist.row().Load(begin);
    const Fragment<float> weights = shortlist.WhereAdmitted(begin, logits, weight);
    double left = 0;
    ForEachIndex([&](int i) { left += weights[i]; });
    left *= (dice.Throw(begin)[1] + 0.5) * 0x1p-32;
    ForEachIndex([&](int i) {
      if (left >= 0 && weights[i] > 0) {
        own.key = Tally::Key(speed, begin + i);
        own.logit = logits[i];
      }
      left -= weights[i];
    });
  }
  return shortlist.row().group().Combine(own);
}

// How far below the best logit the shortlist's best tokens reach a weight of `goal`, rounded up. It
// is infinite if they may not. All weigh at most `total`, and lie within `widest` of the best.
// Every member must call it.
template <typename Group, typename Weight>
KW_HOST_DEVICE float GapThatHolds(const Shortlist<Group>& shortlist, Weight weight, float goal,
                                  float total, float widest) {
  constexpr float kMargin = 1.0001F;  // Covers rounding.
  const float best = shortlist.row().best().value;
  const float bins_per_logit = kHistogramBins / widest;
  const float unit = 0x1p31F / total;
  auto& histogram = shortlist.row().group().histogram();
  histogram.Clear();
  shortlist.ForEachFragment([&](uint32_t begin, const Fragment<float>& logits) {
    const Fragment<float> weights = shortlist.WhereAdmitted(begin, logits, weight);
    ForEachIndex([&](int i) {
      if (weights[i] == 0) return;
      const float bin = std::fmin((best - logits[i]) * bins_per_logit, kHistogramBins - 1.0F);
      histogram.Add(static_cast<int>(bin), static_cast<uint32_t>(weights[i] * unit));
    });
  });
  const Quantile found = histogram.Find(static_cast<uint32_t>(goal * unit * kMargin) + 1);
  const bool holds = found.needed < found.count && found.bin < kHistogramBins - 1;
  return holds ? static_cast<float>(found.bin + 1) / bins_per_logit * kMargin : -Bottom<float>();
}

}  // namespace kernelwire
