#pragma once

// The tokens of a row of logits that sampling still admits, which are always its best ones. Top-k
// and top-p shorten the list by radix selection: each pass sorts a range of ranks into the bins of
// a histogram, and narrows the range to the bin that holds the cut-off. Masses are integers, so the
// cut-off does not depend on how the threads share the row.
//
// A Histogram belongs to a thread group (see rows.h), all of whose members call
//
//   void Clear();
//   void Add(int bin, uint32_t mass), any number of times;
//   Quantile Find(goal), for the first bin at which the running sum reaches goal(total mass).

#include <algorithm>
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

// Each member of the group has its own. The row holds no NaN.
template <typename ThreadGroup>
class Shortlist {
 public:
  // Admits at least the tokens whose logit reaches `floor`, which is finite.
  KW_HOST_DEVICE Shortlist(const ThreadGroup& group, const LogitRow& logits, float floor,
                           float largest)
      : group_(group),
        logits_(logits),
        token_bits_(BitWidth(logits.length() - 1)),
        unused_bits_(logits.type() == DataType::kBFloat16  ? 16
                     : logits.type() == DataType::kFloat16 ? 13
                                                           : 0),
        stretch_(Step() * CeilDiv(logits.length(), Step() * kStretches)),
        largest_(largest),
        low_(RankOf(floor, 0) >> token_bits_ << token_bits_) {}

  KW_HOST_DEVICE bool Admits(float logit, uint32_t token) const {
    return RankOf(logit, token) >= low_;
  }

  // Calls visit(first token, logits) for this member's fragments, except for most of those that
  // have no admitted token. Logits past the row's end are -infinity.
  template <typename Visit>
  KW_HOST_DEVICE void ForEachFragment(Visit visit) {
    const float floor = LeastLogitOf(low_);
    const uint32_t length = logits_.length();
    uint32_t left = live_;
    live_ = 0;
    for (; left != 0 && !group_.stopped(); left &= left - 1) {
      const uint32_t stretch = BitWidth(left & -left) - 1;
      uint32_t begin = stretch * stretch_ + group_.rank() * kFragmentSize;
      if (begin >= length) return;
      for (const uint32_t end = begin + stretch_; begin < end && begin < length; begin += Step()) {
        const Fragment<float> fragment = logits_.Load(begin);
        if (LargestOf(fragment) < floor) continue;
        live_ |= 1U << stretch;
        visit(begin, fragment);
      }
    }
  }

  // Keeps the fewest best tokens whose mass(logit) adds up to goal(the mass of all), which is from
  // 1 to that mass.
  template <typename Histogram, typename Mass, typename Goal>
  KW_HOST_DEVICE void Shorten(Histogram& histogram, Mass mass, Goal goal) {
    uint64_t high = RankOf(largest_, 0);
    uint64_t needed = 0;
    while (!group_.stopped()) {
      const uint64_t range = high - low_;
      const int shift = BitWidth(range >> kHistogramBits);
      histogram.Clear();
      ForEachFragment([&](uint32_t begin, const Fragment<float>& fragment) {
        ForEachIndex([&](int i) {
          const uint64_t depth = high - RankOf(fragment[i], begin + i);  // It wraps above `high`.
          if (depth <= range) histogram.Add(static_cast<int>(depth >> shift), mass(fragment[i]));
        });
      });
      const Quantile found =
          histogram.Find([&](uint64_t total) { return needed == 0 ? goal(total) : needed; });
      high -= static_cast<uint64_t>(found.bin) << shift;
      low_ = high - std::min(high - low_, (uint64_t{1} << shift) - 1);
      needed = found.needed;
      if (shift == 0 || needed == found.mass) return;
    }
  }

 private:
  static constexpr uint32_t kStretches = 32;
  static constexpr uint32_t kSign = 1U << 31;

  KW_HOST_DEVICE static int BitWidth(uint64_t bits) {
#ifdef __CUDA_ARCH__
    return 64 - __clzll(bits);
#else
    return std::bit_width(bits);
#endif
  }

  KW_HOST_DEVICE uint32_t Step() const { return group_.size() * kFragmentSize; }

  // Orders tokens as integers: by logit, and among equals the first is highest. It has no more bits
  // than that takes, since each twelve cost a pass.
  KW_HOST_DEVICE uint64_t RankOf(float logit, uint32_t token) const {
    const auto bits = std::bit_cast<uint32_t>(logit + 0.0F);  // The sum turns -0 into 0.
    const uint32_t ordered = bits >= kSign ? ~bits : bits | kSign;
    return uint64_t{ordered >> unused_bits_} << token_bits_ | (~token & ((1U << token_bits_) - 1));
  }

  KW_HOST_DEVICE float LeastLogitOf(uint64_t rank) const {
    const uint32_t ordered = static_cast<uint32_t>(rank >> token_bits_) << unused_bits_;
    return std::bit_cast<float>(ordered >= kSign ? ordered ^ kSign : ~ordered);
  }

  const ThreadGroup& group_;
  LogitRow logits_;
  int token_bits_;
  int unused_bits_;   // The lowest of a float, which the logits' type does not have.
  uint32_t stretch_;  // The length of each of the row's kStretches stretches.
  float largest_;
  uint64_t low_;         // The lowest rank that is admitted.
  uint32_t live_ = ~0U;  // A bit for each stretch where this member may have an admitted token.
};

}  // namespace kernelwire
