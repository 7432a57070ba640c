#pragma once

// The tokens of a row of logits that sampling still admits, which are always its best ones. Top-k
// and top-p shorten the list by radix selection: each pass sorts a range of ranks into the bins of
// a histogram, and narrows the range to the bin that holds the cut-off. Masses are integers, so the
// cut-off does not depend on how the threads share the row.
//
// A member of the group deals its fragments into a few stripes, and remembers the largest logit of
// each. Later passes read only the stripes that have a token on the list.
//
// The thread group (see rows.h) has uint64_t Largest(value) in place of Reduce. A Histogram belongs
// to it, and all its members call
//
//   void Clear();
//   void Add(bin, mass), any number of times, also with a fragment of each;
//   Quantile Find(goal), for the first bin at which the running sum reaches goal(total mass).

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "kernels/common/rowwise/logit_row.h"
#include "kernels/common/rowwise/reductions.h"
#include "kernels/common/rowwise/rows.h"

namespace kernelwire {

inline constexpr int kHistogramBits = 12;
inline constexpr int kHistogramBins = 1 << kHistogramBits;

struct Quantile {
  int bin;
  uint64_t mass;    // Of the bin.
  uint64_t needed;  // How much of that the goal takes.
};

KW_HOST_DEVICE int BitWidth(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(bits);
#else
  return std::bit_width(bits);
#endif
}

template <typename Visit>
KW_HOST_DEVICE void ForEachBit(uint32_t bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit(BitWidth(bits & -bits) - 1);
}

// values[index], for 32-bit values. Indexing, or even selecting, would take them out of registers.
template <typename T, size_t kCount>
KW_HOST_DEVICE T Pick(const std::array<T, kCount>& values, int index) {
  uint32_t bits = 0;
  ForEachIndex<kCount>([&](int i) { bits |= std::bit_cast<uint32_t>(values[i]) * (i == index); });
  return std::bit_cast<T>(bits);
}

// Each member of the group has its own. NaN counts as the largest logit.
template <typename ThreadGroup>
class Shortlist {
 public:
  using Token = Candidate<float, uint32_t>;

  // Reads the row, which is not empty, and admits all of it.
  KW_HOST_DEVICE Shortlist(const ThreadGroup& group, const LogitRow& logits)
      : group_(group),
        logits_(logits),
        token_bits_(BitWidth((logits.length() - 1) | (kFragmentSize - 1))),
        unused_bits_(logits.type() == DataType::kBFloat16  ? 16
                     : logits.type() == DataType::kFloat16 ? 13
                                                           : 0) {
    FindMaxima();
    own_best_ = {LargestOf(maxima_), UINT32_MAX};
    ForEachFragmentFrom(
        own_best_.value, kAllStripes, [&](uint32_t begin, const Fragment<float>& fragment) {
          const float largest = LargestOf(fragment);
          own_best_ = Token::Better(own_best_, {largest, begin + PlaceOf(largest, fragment)});
        });
    best_ = BestOfGroup(own_best_);
  }

  // Every member must call it.
  KW_HOST_DEVICE Token BestOfGroup(const Token& own) const {
    const uint32_t ordered = std::isnan(own.value) ? ~0U : Ordered(own.value);
    const uint64_t best = group_.Largest(uint64_t{ordered} << 32 | ~own.index);
    return {Unordered(static_cast<uint32_t>(best >> 32)), ~static_cast<uint32_t>(best)};
  }

  // The first of the largest logits.
  KW_HOST_DEVICE const Token& best() const { return best_; }

  KW_HOST_DEVICE bool Admits(float logit, uint32_t token) const {
    return RankOf(logit, token) >= low_;
  }

  // Keeps at least the admitted tokens whose logit reaches `floor`.
  KW_HOST_DEVICE void DropBelow(float floor) {
    low_ = std::max(low_, RankOf(floor, 0) >> token_bits_ << token_bits_);
  }

  // Calls visit(first token, logits) for this member's fragments, except for most of those that
  // have no admitted token. Logits past the row's end are -infinity.
  template <typename Visit>
  KW_HOST_DEVICE void ForEachFragment(Visit visit) const {
    ForEachFragmentFrom(LogitOf(low_, 0), kAllStripes, visit);
  }

  // Keeps the k best tokens, if as many are admitted.
  template <typename Histogram>
  KW_HOST_DEVICE void KeepBest(Histogram& histogram, uint32_t k) {
    const auto goal = [&](uint64_t count) { return std::min<uint64_t>(k, count); };
    // The k-th best of the members' own best tokens is a bound that few others reach.
    if (k <= static_cast<uint32_t>(group_.size()) / 2) {
      const uint64_t high = RankOf(best_.value, 0);
      const int shift = BitWidth((high - low_) >> kHistogramBits);
      histogram.Clear();
      // Members that have none count at the bottom.
      const bool has_token = own_best_.index < logits_.length();
      const uint64_t rank =
          has_token ? std::max(RankOf(own_best_.value, own_best_.index), low_) : low_;
      histogram.Add(static_cast<int>((high - rank) >> shift), 1);
      Narrow(high, histogram.Find(goal).bin, shift);
    }
    Shorten(histogram, [](float) { return 1U; }, goal);
  }

  // Keeps the fewest best tokens whose mass(logit) adds up to goal(the mass of all), which is from
  // 1 to that mass. A larger logit has no smaller mass.
  template <typename Histogram, typename Mass, typename Goal>
  KW_HOST_DEVICE void Shorten(Histogram& histogram, Mass mass, Goal goal) {
    uint64_t high = RankOf(best_.value, 0);
    uint64_t needed = 0;
    uint32_t stripes = kAllStripes;
    while (!group_.stopped()) {
      const int shift = Count(histogram, high, needed == 0, stripes, mass);
      const Quantile found =
          histogram.Find([&](uint64_t total) { return needed == 0 ? goal(total) : needed; });
      high = Narrow(high, found.bin, shift);
      needed = found.needed;
      const bool has_one_token = 2 * found.mass < 3 * uint64_t{mass(LogitOf(low_, 0))};
      if (shift == 0 || needed == found.mass || has_one_token) return;
    }
  }

  // Orders tokens as integers: by logit, and among equals the first is highest. It has no more bits
  // than that takes, since each twelve cost a pass.
  KW_HOST_DEVICE uint64_t RankOf(float logit, uint32_t token) const {
    return uint64_t{Ordered(logit) >> unused_bits_} << token_bits_ | TokenOf(token);
  }

  KW_HOST_DEVICE uint32_t TokenOf(uint64_t rank) const {
    return ~static_cast<uint32_t>(rank) & ((1U << token_bits_) - 1);
  }

 private:
  static constexpr int kStripes = 32;
  static constexpr uint32_t kAllStripes = ~0U;
  static constexpr uint32_t kSign = 1U << 31;

  // The sum turns -0 into 0, and on a GPU every NaN into the positive one.
  KW_HOST_DEVICE static uint32_t Ordered(float logit) {
    const auto bits = std::bit_cast<int32_t>(logit + 0.0F);
    return bits ^ (bits >> 31 | kSign);
  }
  KW_HOST_DEVICE static float Unordered(uint32_t ordered) {
    return std::bit_cast<float>(ordered >= kSign ? ordered ^ kSign : ~ordered);
  }

  KW_HOST_DEVICE uint32_t First() const { return group_.rank() * kFragmentSize; }
  KW_HOST_DEVICE uint32_t Step() const { return group_.size() * kFragmentSize; }

  KW_HOST_DEVICE void FindMaxima() {
    ForEachIndex<kStripes>([&](int stripe) { maxima_[stripe] = Bottom<float>(); });
    const uint32_t in_vectors = logits_.length_in_vectors();
    for (uint32_t begin = First(); begin < in_vectors && !group_.stopped();
         begin += kStripes * Step()) {
      logits_.ReadVectors<kStripes>(begin, Step(),
                                    [&](int stripe, const Fragment<float>& fragment) {
                                      maxima_[stripe] = Max(maxima_[stripe], LargestOf(fragment));
                                    });
    }
    if (in_vectors == logits_.length()) return;
    for (uint32_t turn = in_vectors / Step(); !group_.stopped(); ++turn) {
      const uint32_t begin = First() + turn * Step();
      if (begin >= logits_.length()) return;
      const float largest = LargestOf(logits_.Decode(logits_.Fetch(begin)));
      ForEachIndex<kStripes>([&](int stripe) {
        maxima_[stripe] =
            Max(maxima_[stripe],
                static_cast<int>(turn % kStripes) == stripe ? largest : Bottom<float>());
      });
    }
  }

  // In the stripes that have a bit in `stripes`. Skips fragments that are all below `floor`.
  template <typename Visit>
  KW_HOST_DEVICE void ForEachFragmentFrom(float floor, uint32_t stripes, Visit visit) const {
    uint32_t live = 0;
    ForEachIndex<kStripes>([&](int stripe) { live |= maxima_[stripe] < floor ? 0 : 1U << stripe; });
    live &= stripes;
    const auto first_live = [&] {
      return live == 0 ? logits_.length() : First() + (BitWidth(live & -live) - 1) * Step();
    };
    // The next fragment loads while this one is visited.
    uint32_t next = first_live();
    LogitRow::Words words = logits_.Fetch(next);
    while (next < logits_.length() && !group_.stopped()) {
      const uint32_t begin = next;
      const Fragment<float> fragment = logits_.Decode(words);
      next += kStripes * Step();
      if (next >= logits_.length()) {
        live &= live - 1;
        next = first_live();
      }
      words = logits_.Fetch(next);
      if (!(LargestOf(fragment) < floor)) visit(begin, fragment);
    }
  }

  // Fills the histogram with the admitted tokens from rank `high` down. Returns the logarithm of
  // the ranks in a bin. All those tokens are in `stripes`, and it drops some that have none.
  template <typename Histogram, typename Mass>
  KW_HOST_DEVICE int Count(Histogram& histogram, uint64_t high, bool is_first, uint32_t& stripes,
                           Mass mass) const {
    constexpr int kMostUnusedBinBits = 4;
    const uint64_t range = high - low_;
    const int shift = BitWidth(range >> kHistogramBits);
    histogram.Clear();
    // A wide first pass has most tokens. Its bins are whole logits, which are quicker to find.
    const bool is_wide = shift + kMostUnusedBinBits >= token_bits_ && range >> token_bits_ != 0;
    if (is_wide && is_first && TokenOf(~low_) == 0) {
      const int logit_shift = std::max(shift - token_bits_, 0);
      const auto top = static_cast<uint32_t>(high >> token_bits_);
      const auto deepest = static_cast<uint32_t>(range >> token_bits_);
      ForEachFragment([&](uint32_t, const Fragment<float>& fragment) {
        Fragment<uint32_t> bins;
        Fragment<uint32_t> masses;
        ForEachIndex([&](int i) {
          const uint32_t depth = top - (Ordered(fragment[i]) >> unused_bits_);
          const uint32_t own = mass(fragment[i]);
          bins[i] = (depth >> logit_shift) % kHistogramBins;
          masses[i] = depth <= deepest ? own : 0;
        });
        histogram.Add(bins, masses);
      });
      return logit_shift + token_bits_;
    }
    const float floor = LogitOf(low_, 0);
    const float ceiling = LogitOf(high, ~0U);
    const int step_bits = BitWidth(Step() - 1);
    const uint32_t searched = stripes;
    stripes = 0;
    ForEachFragmentFrom(floor, searched, [&](uint32_t begin, const Fragment<float>& fragment) {
      ForEachInside(fragment, floor, ceiling, [&](int i, float logit) {
        const uint64_t depth = high - RankOf(logit, begin + i);
        if (depth > range) return;
        histogram.Add(static_cast<int>(depth >> shift), mass(logit));
        stripes |= 1U << (begin >> step_bits) % kStripes;
      });
    });
    return shift;
  }

  // Calls visit(i, logit) for those between the bounds. They are few, so the threads of a warp take
  // theirs together, wherever each stands.
  template <typename Visit>
  KW_HOST_DEVICE static void ForEachInside(const Fragment<float>& fragment, float floor,
                                           float ceiling, Visit visit) {
    uint32_t inside = 0;
    ForEachIndex(
        [&](int i) { inside |= fragment[i] < floor || fragment[i] > ceiling ? 0 : 1U << i; });
    ForEachBit(inside, [&](int i) { visit(i, Pick(fragment, i)); });
  }

  // Drops the bins after `bin`, of a histogram that starts at rank `high`. Returns the bin's start.
  KW_HOST_DEVICE uint64_t Narrow(uint64_t high, int bin, int shift) {
    high -= static_cast<uint64_t>(bin) << shift;
    low_ = high - std::min(high - low_, (uint64_t{1} << shift) - 1);
    return high;
  }

  // A bound on the logits of a rank: from below if `unused` is 0, and from above if it is all ones.
  // Beyond the infinities it is NaN, which excludes nothing.
  KW_HOST_DEVICE float LogitOf(uint64_t rank, uint32_t unused) const {
    const uint32_t ordered = static_cast<uint32_t>(rank >> token_bits_) << unused_bits_ |
                             (unused & ((1U << unused_bits_) - 1));
    return Unordered(ordered);
  }

  const ThreadGroup& group_;
  LogitRow logits_;
  int token_bits_;
  int unused_bits_;  // The lowest of a float, which the logits' type does not have.
  std::array<float, kStripes> maxima_;
  Token own_best_;
  Token best_;
  uint64_t low_ = 0;  // The lowest rank that is admitted.
};

}  // namespace kernelwire
