#pragma once

// The tokens of a row of logits that are still admitted, which are always its best ones.
//
// Top-k first finds a bound that few tokens reach, and sorts those. While they are too many, radix
// selection narrows the search: each pass counts a range of ranks into the bins of a histogram, and
// keeps the bin that holds the cut-off.
//
// The group (see striped_row.h) has a histogram() and a ranking(). On each, all members call
// Clear(), then Add(bin, count) or Add(rank) any number of times, and last
//
//   Quantile Find(k), for the first bin at which the running count reaches k, or else the total;
//   uint32_t Sort(), for the number of ranks. Up to kMaxRanked are then at [place], highest first.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

#include "kernels/common/rowwise/striped_row.h"

namespace kernelwire {

inline constexpr int kHistogramBits = 12;
inline constexpr int kHistogramBins = 1 << kHistogramBits;
inline constexpr uint32_t kMaxRanked = 512;

struct Quantile {
  int bin;
  uint32_t count;   // Of the bin.
  uint32_t needed;  // How many of those the first k take.
};

// Each member of the group has its own.
template <typename Group>
class Shortlist {
 public:
  // Admits all of a row whose best token has been found.
  KW_HOST_DEVICE explicit Shortlist(const StripedRow<Group>& row)
      : row_(row),
        token_bits_(BitWidth((row.length() - 1) | (kFragmentSize - 1))),
        unused_bits_(row.type() == DataType::kBFloat16  ? 16
                     : row.type() == DataType::kFloat16 ? 13
                                                        : 0) {}

  KW_HOST_DEVICE const StripedRow<Group>& row() const { return row_; }
  KW_HOST_DEVICE bool Admits(const Token& token) const { return RankOf(token) >= low_; }

  // Drops the tokens that are more than `gap` below the best one, which is finite.
  KW_HOST_DEVICE void KeepWithin(float gap) {
    const float best = row_.best().value;
    const float floor = Max(best - gap, std::numeric_limits<float>::lowest());
    // Both the difference and a logit's type must round up.
    const uint32_t ordered = Ordered(floor) + (best - floor > gap ? 1 : 0);
    const uint32_t least = (ordered + (ordered >= kSign ? UnusedMask() : 0)) >> unused_bits_;
    low_ = std::max(low_, uint64_t{least} << token_bits_);
  }

  // Drops a token, which is not the best, and all that are worse.
  KW_HOST_DEVICE void KeepAbove(const Token& token) { low_ = std::max(low_, RankOf(token) + 1); }

  // Keeps the k best tokens, if as many are admitted. Every member must call it.
  KW_HOST_DEVICE void KeepBest(uint32_t k) {
    const bool is_bounded = k <= row_.CountStripes() / 2;
    if (is_bounded) KeepBestOfMaxima(k);
    const Search whole = {.high = HighestRank(), .needed = k, .stripes = row_.kAllStripes};
    Search search = whole;
    for (bool sorts = is_bounded && k <= kMaxRanked; !row_.group().stopped();) {
      const uint32_t count = sorts ? Sort(search) : UINT32_MAX;
      if (count > kMaxRanked) {
        sorts = Count(search) <= kMaxRanked / 2;
        continue;
      }
      if (count > search.needed) low_ = row_.group().ranking()[search.needed - 1];
      if (search.high == whole.high || k > kMaxRanked) return;
      search = whole;  // For AtPlace.
    }
  }

  // After KeepBest, with a k of at most kMaxRanked.
  KW_HOST_DEVICE Token AtPlace(uint32_t place) const {
    const uint64_t rank = row_.group().ranking()[place];
    return {LogitOf(rank), IndexOf(rank)};
  }

  // Calls visit(first token, logits) for this member's fragments, except for most of those that
  // have no admitted token.
  template <typename Visit>
  KW_HOST_DEVICE void ForEachFragment(Visit visit) const {
    row_.ForEachFragmentFrom(LogitOf(low_), row_.kAllStripes, visit);
  }

  // After KeepWithin. Gives value(logit), which is finite, for a fragment's admitted tokens, and 0
  // for the others.
  template <typename Value>
  KW_HOST_DEVICE Fragment<float> WhereAdmitted(uint32_t begin, Fragment<float> logits,
                                               Value value) const {
    // Tokens that tie with the last admitted one are admitted if they come before it.
    const uint32_t last = IndexOf(low_);
    const float with_ties = LogitOf(low_);
    const float without_ties = LogitOf(low_ + (uint64_t{1} << token_bits_));
    const float floor = begin <= last ? with_ties : without_ties;
    if (last - begin < kFragmentSize - 1) {
      ForEachIndex([&](int i) {
        if (begin + i > last && logits[i] == floor) logits[i] = Bottom<float>();
      });
    }
    // A GPU multiplies at twice the rate at which it selects.
    Fragment<float> values;
    ForEachIndex([&](int i) { values[i] = value(logits[i]) * (logits[i] >= floor ? 1.0F : 0.0F); });
    return values;
  }

 private:
  static constexpr uint32_t kSign = 1U << 31;

  // The cut-off is between low_ and `high`, after `needed` tokens. All those are in `stripes`.
  struct Search {
    uint64_t high;
    uint32_t needed;
    uint32_t stripes;
  };

  KW_HOST_DEVICE uint32_t UnusedMask() const { return (1U << unused_bits_) - 1; }

  // Orders tokens as integers: by logit, and among equals the first is highest. It has no more bits
  // than that takes, since each twelve cost a pass of radix selection.
  KW_HOST_DEVICE uint64_t RankOf(const Token& token) const {
    return uint64_t{Ordered(token.value) >> unused_bits_} << token_bits_ | IndexOf(token.index);
  }
  KW_HOST_DEVICE uint64_t HighestRank() const { return RankOf({row_.best().value, 0}); }

  KW_HOST_DEVICE uint32_t IndexOf(uint64_t rank) const {
    return ~static_cast<uint32_t>(rank) & ((1U << token_bits_) - 1);
  }

  // Beyond the infinities it is NaN, which as a bound excludes nothing.
  KW_HOST_DEVICE float LogitOf(uint64_t rank) const {
    const uint32_t ordered = static_cast<uint32_t>(rank >> token_bits_) << unused_bits_;
    return std::bit_cast<float>(ordered >= kSign ? ordered ^ kSign : ~(ordered | UnusedMask()));
  }

  // The k-th best of the members' own best tokens is a bound that few others reach. A large k takes
  // the stripes' maxima instead, each as the last token that could have it.
  KW_HOST_DEVICE void KeepBestOfMaxima(uint32_t k) {
    auto& histogram = row_.group().histogram();
    const uint64_t high = HighestRank();
    const int shift = BitWidth((high - low_) >> kHistogramBits);
    // Those that are not admitted count at the bottom.
    const auto count = [&](const Token& token) {
      histogram.Add(static_cast<int>((high - std::max(RankOf(token), low_)) >> shift), 1);
    };
    histogram.Clear();
    if (k <= static_cast<uint32_t>(row_.group().size()) / 2) {
      count(row_.own_best());
    } else {
      row_.ForEachMaximum([&](float logit) { count({logit, UINT32_MAX}); });
    }
    Narrow(high, histogram.Find(k).bin, shift);
  }

  // Returns how many tokens the search has left.
  KW_HOST_DEVICE uint32_t Sort(const Search& search) const {
    auto& ranking = row_.group().ranking();
    const float floor = LogitOf(low_);
    ranking.Clear();
    row_.ForEachFragmentFrom(
        floor, search.stripes, [&](uint32_t begin, const Fragment<float>& logits) {
          ForEachBetween(begin, logits, floor, LogitOf(search.high), [&](const Token& token) {
            if (const uint64_t rank = RankOf(token); rank >= low_ && rank <= search.high)
              ranking.Add(rank);
          });
        });
    return ranking.Sort();
  }

  // One pass of radix selection. Returns how many tokens the search has left.
  KW_HOST_DEVICE uint32_t Count(Search& search) {
    auto& histogram = row_.group().histogram();
    const uint64_t range = search.high - low_;
    const int shift = BitWidth(range >> kHistogramBits);
    const float floor = LogitOf(low_);
    const bool has_most = search.high == HighestRank();
    uint32_t stripes = 0;
    histogram.Clear();
    row_.ForEachFragmentFrom(
        floor, search.stripes, [&](uint32_t begin, const Fragment<float>& logits) {
          const auto count = [&](const Token& token) {
            const uint64_t depth = search.high - RankOf(token);
            if (depth > range) return;
            histogram.Add(static_cast<int>(depth >> shift), 1);
            stripes |= row_.StripeBit(begin);
          };
          if (!has_most) return ForEachBetween(begin, logits, floor, LogitOf(search.high), count);
          ForEachIndex([&](int i) { count({logits[i], begin + i}); });
        });
    const Quantile found = histogram.Find(search.needed);
    search = {Narrow(search.high, found.bin, shift), found.needed, stripes};
    return found.count;
  }

  // Calls visit(token) for those between the bounds. They are few, so the threads of a warp take
  // theirs together, wherever each stands.
  template <typename Visit>
  KW_HOST_DEVICE static void ForEachBetween(uint32_t begin, const Fragment<float>& logits,
                                            float floor, float ceiling, Visit visit) {
    uint32_t between = 0;
    ForEachIndex([&](int i) { between |= logits[i] < floor || logits[i] > ceiling ? 0 : 1U << i; });
    for (; between != 0; between &= between - 1) {
      // Indexing, or even selecting, would take the logits out of registers.
      const int place = LowestBit(between);
      uint32_t bits = 0;
      ForEachIndex([&](int i) { bits |= std::bit_cast<uint32_t>(logits[i]) * (i == place); });
      visit(Token{std::bit_cast<float>(bits), begin + place});
    }
  }

  // Drops the bins after `bin`, of a histogram that starts at rank `high`. Returns the bin's start.
  KW_HOST_DEVICE uint64_t Narrow(uint64_t high, int bin, int shift) {
    high -= static_cast<uint64_t>(bin) << shift;
    low_ = high - std::min(high - low_, (uint64_t{1} << shift) - 1);
    return high;
  }

  const StripedRow<Group>& row_;
  int token_bits_;
  int unused_bits_;   // The lowest of a float, which the logits' type does not have.
  uint64_t low_ = 0;  // The lowest rank that is admitted.
};

}  // namespace kernelwire
