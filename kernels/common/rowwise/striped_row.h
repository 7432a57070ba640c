#pragma once

// A row of logits that a group of threads reads several times, and mostly for its few best tokens.
// Each member deals its fragments into 32 stripes, and remembers the largest logit of each. Later
// passes read only the stripes that reach a floor.
//
// The group has rank(), size() and stopped() as in rows.h, and its size is a power of two. All its
// members call these together:
//
//   Tally Combine(Tally), which gives each the largest key with its logit, and the sum of masses;
//   void Sync(), after which each sees what the others wrote to memory;
//   void ClearFlags().
//
// Between those any member may call SetFlags(member, bits), and read its own flags().

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/common/rowwise/logit_row.h"
#include "kernels/common/rowwise/reductions.h"

namespace kernelwire {

using Token = Candidate<float, uint32_t>;

// What a member found in a pass. It is made of integers, so that the group's result does not depend
// on how its members share the row.
struct Tally {
  // The higher score wins, and of equal ones the first token.
  KW_HOST_DEVICE static uint64_t Key(uint32_t score, uint32_t token) {
    return uint64_t{score} << 32 | ~token;
  }
  KW_HOST_DEVICE Token winner() const { return {logit, ~static_cast<uint32_t>(key)}; }

  uint64_t key = 0;
  float logit = 0;
  uint64_t mass = 0;
};

KW_HOST_DEVICE int BitWidth(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(bits);
#else
  return std::bit_width(bits);
#endif
}

KW_HOST_DEVICE int LowestBit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(bits) - 1;
#else
  return std::countr_zero(bits);
#endif
}

// An integer in the order of the logits. NaN is the largest, and the sum turns -0 into 0.
KW_HOST_DEVICE uint32_t Ordered(float logit) {
  const auto bits = std::bit_cast<int32_t>(logit + 0.0F);
  return std::isnan(logit) ? ~0U : bits ^ (bits >> 31 | 1U << 31);
}

// Each member of the group has its own.
template <typename Group>
class StripedRow {
 public:
  static constexpr uint32_t kAllStripes = ~0U;

  // Reads the row, which is not empty.
  KW_HOST_DEVICE StripedRow(Group& group, const LogitRow& logits)
      : group_(group),
        logits_(logits),
        first_(group.rank() * kFragmentSize),
        step_bits_(LowestBit(group.size() * kFragmentSize)) {
    ForEachIndex<kStripes>([&](int stripe) { maxima_[stripe] = Bottom<float>(); });
    const uint32_t in_vectors = logits_.length_in_vectors();
    for (uint32_t begin = first_; begin < in_vectors && !group_.stopped(); begin += Sweep()) {
      logits_.ReadMaxima<kStripes>(begin, Step(), [&](int stripe, float largest) {
        maxima_[stripe] = Max(maxima_[stripe], largest);
      });
    }
    if (in_vectors == length()) return;
    for (uint32_t begin = first_ + (in_vectors & -Step()); begin < length() && !group_.stopped();
         begin += Step()) {
      Note(begin, Load(begin));
    }
  }

  KW_HOST_DEVICE Group& group() const { return group_; }
  KW_HOST_DEVICE const LogitRow& unedited() const { return logits_; }
  KW_HOST_DEVICE uint32_t length() const { return logits_.length(); }
  // One that holds every logit.
  KW_HOST_DEVICE DataType type() const {
    return copy_ != nullptr ? DataType::kFloat32 : logits_.type();
  }
  KW_HOST_DEVICE uint32_t StripeBit(uint32_t token) const {
    return 1U << (token >> step_bits_) % kStripes;
  }

  // Finds the first of the largest logits. Every member must call it.
  KW_HOST_DEVICE void FindBest() {
    float largest = Bottom<float>();
    ForEachMaximum([&](float logit) { largest = Max(largest, logit); });
    uint32_t first = UINT32_MAX;
    ForEachFragmentFrom(largest, kAllStripes, [&](uint32_t begin, const Fragment<float>& fragment) {
      const float own = LargestOf(fragment);
      if (Ordered(own) == Ordered(largest)) first = Min(first, begin + PlaceOf(own, fragment));
    });
    own_best_ = {largest, first};
    best_ = group_.Combine({.key = Tally::Key(Ordered(largest), first), .logit = largest}).winner();
  }
  KW_HOST_DEVICE const Token& best() const { return best_; }
  // It is -infinity at UINT32_MAX if this member has no fragment.
  KW_HOST_DEVICE const Token& own_best() const { return own_best_; }

  // Calls visit(the largest logit) for each of this member's stripes. It may skip empty ones.
  template <typename Visit>
  KW_HOST_DEVICE void ForEachMaximum(Visit visit) const {
    ForEachStripe([&](int stripe) { visit(maxima_[stripe]); });
  }
  // Those of the whole group that are not empty.
  KW_HOST_DEVICE uint32_t CountStripes() const {
    return (std::min(length(), Sweep()) - 1) / kFragmentSize + 1;
  }

  // One of this member's fragments. Logits past the row's end are -infinity.
  KW_HOST_DEVICE Fragment<float> Load(uint32_t begin) const {
    const bool is_copied = (copied_stripes_ & StripeBit(begin)) != 0;
    return Decode(Fetch(begin, is_copied), is_copied);
  }

  // Calls visit(first token, logits) for this member's fragments.
  template <typename Visit>
  KW_HOST_DEVICE void ForEachFragment(Visit visit) const {
    ForEachFragmentIn(kAllStripes, visit);
  }

  // The same in the stripes that have a bit in `stripes`, for those not all below `floor`.
  template <typename Visit>
  KW_HOST_DEVICE void ForEachFragmentFrom(float floor, uint32_t stripes, Visit visit) const {
    uint32_t live = 0;
    ForEachStripe([&](int stripe) { live |= maxima_[stripe] < floor ? 0 : 1U << stripe; });
    const bool is_one_sweep = length() <= Sweep();
    ForEachFragmentIn(live & stripes, [&](uint32_t begin, const Fragment<float>& fragment) {
      if (is_one_sweep || !(LargestOf(fragment) < floor)) visit(begin, fragment);
    });
  }

  // For each i below `count`, gives token_of(i) the logit edit(i, its logit), unless it is past the
  // row's end. Only the stripes of those tokens move to `copy`, which is aligned and has room for
  // the row in whole fragments. Every member must call it.
  template <typename TokenOf, typename EditLogit>
  KW_HOST_DEVICE void Edit(float* copy, int64_t count, TokenOf token_of, EditLogit edit) {
    const auto for_each_edit = [&](auto visit) {
      for (int64_t i = group_.rank(); i < count && !group_.stopped(); i += group_.size()) {
        if (const uint32_t token = token_of(i); token < length()) visit(i, token);
      }
      group_.Sync();
    };
    group_.ClearFlags();
    for_each_edit([&](int64_t, uint32_t token) {
      group_.SetFlags(static_cast<int>(token / kFragmentSize) & (group_.size() - 1),
                      StripeBit(token));
    });
    const uint32_t stripes = group_.flags();
    ForEachFragmentIn(stripes, [&](uint32_t begin, const Fragment<float>& fragment) {
      LogitRow::StoreFloats(fragment, copy + begin);
    });
    group_.Sync();
    for_each_edit([&](int64_t i, uint32_t token) { copy[token] = edit(i, logits_.At(token)); });

    copy_ = copy;
    copied_stripes_ = stripes;
    ForEachStripe([&](int stripe) {
      maxima_[stripe] = (stripes >> stripe & 1) != 0 ? Bottom<float>() : maxima_[stripe];
    });
    ForEachFragmentIn(
        stripes, [&](uint32_t begin, const Fragment<float>& fragment) { Note(begin, fragment); });
  }

 private:
  static constexpr int kStripes = 32;

  // From a member's fragment to its next, and to the next in the same stripe.
  KW_HOST_DEVICE uint32_t Step() const { return 1U << step_bits_; }
  KW_HOST_DEVICE uint32_t Sweep() const { return kStripes * Step(); }

  // Skips most of those that a short row leaves empty.
  template <typename Body>
  KW_HOST_DEVICE void ForEachStripe(Body body) const {
    constexpr int kBatch = 8;
    ForEachIndex<kStripes / kBatch>([&](int batch) {
      if (batch * kBatch * Step() >= length()) return;
      ForEachIndex<kBatch>([&](int i) { body(batch * kBatch + i); });
    });
  }

  KW_HOST_DEVICE LogitRow::Words Fetch(uint32_t begin, bool is_copied) const {
    return is_copied ? LogitRow::FetchFloats(copy_ + begin) : logits_.Fetch(begin);
  }
  KW_HOST_DEVICE Fragment<float> Decode(const LogitRow::Words& words, bool is_copied) const {
    return is_copied ? std::bit_cast<Fragment<float>>(words) : logits_.Decode(words);
  }

  // Raises its stripe's maximum. Indexing would take the maxima out of registers.
  KW_HOST_DEVICE void Note(uint32_t begin, const Fragment<float>& fragment) {
    const uint32_t bit = StripeBit(begin);
    const float largest = LargestOf(fragment);
    ForEachStripe([&](int stripe) {
      maxima_[stripe] = Max(maxima_[stripe], (bit >> stripe & 1) != 0 ? largest : Bottom<float>());
    });
  }

  template <typename Visit>
  KW_HOST_DEVICE void ForEachFragmentIn(uint32_t stripes, Visit visit) const {
    for (uint32_t first = first_; first < length() && !group_.stopped(); first += Sweep()) {
      const uint32_t fragments =
          std::min<uint32_t>(((length() - first - 1) >> step_bits_) + 1, kStripes);
      uint32_t left = stripes & kAllStripes >> (kStripes - fragments);
      if (left == 0) continue;
      uint32_t next = 0;
      bool is_copied = false;
      LogitRow::Words words;
      const auto fetch_next = [&] {
        next = first + (LowestBit(left) << step_bits_);
        is_copied = (left & -left & copied_stripes_) != 0;
        words = Fetch(next, is_copied);
      };
      // The next fragment loads while this one is visited.
      for (fetch_next(); left != 0;) {
        const uint32_t begin = next;
        const Fragment<float> fragment = Decode(words, is_copied);
        left &= left - 1;
        if (left != 0) fetch_next();
        visit(begin, fragment);
      }
    }
  }

  Group& group_;
  LogitRow logits_;
  uint32_t first_;
  int step_bits_;
  const float* copy_ = nullptr;
  uint32_t copied_stripes_ = 0;
  std::array<float, kStripes> maxima_;
  Token own_best_ = {};
  Token best_ = {};
};

}  // namespace kernelwire
