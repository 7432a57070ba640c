#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/common/attention/params.h"
#include "kernels/common/philox.h"

namespace kernelwire {

// The dropout mask of one query head of one sequence. Requires params.dropout > 0.
//
// A key is kept if its 16 random bits reach a threshold. One draw from Philox serves the eight keys
// that a tensor-core thread holds of a group of 32: keys 8w + 2t and 8w + 2t + 1 get the low and
// the high half of word w of the group's draw t.
class Dropout {
 public:
  static constexpr int kGroupKeys = 32;
  static constexpr int kDrawKeys = 8;

  KW_HOST_DEVICE static uint64_t PhiloxKeyOf(const AttentionParams& params) {
    return PhiloxKey(params.dropout_seed != nullptr ? *params.dropout_seed : 0,
                     params.dropout_offset != nullptr ? *params.dropout_offset : 0);
  }

  KW_HOST_DEVICE Dropout(const AttentionParams& params, uint64_t philox_key, int32_t batch,
                         int32_t head)
      : philox_key_(philox_key),
        threshold_(std::min(static_cast<uint32_t>(params.dropout * 0x1p16F), 0xFFFFU)),
        batch_(batch),
        head_(head) {}
  KW_HOST_DEVICE Dropout(const AttentionParams& params, int32_t batch, int32_t head)
      : Dropout(params, PhiloxKeyOf(params), batch, head) {}

  // The draw that serves `key`.
  KW_HOST_DEVICE std::array<uint32_t, 4> Draw(uint32_t row, uint32_t key) const {
    return Philox<kRounds>(philox_key_, {head_, key / kGroupKeys * 4 + key % 8 / 2, batch_, row});
  }

  // Whether the key that has the low (0) or the high (1) half of a word is kept.
  KW_HOST_DEVICE bool KeepsHalf(uint32_t word, int half) const {
    return (half == 0 ? word << 16 : word) >= threshold_ << 16;
  }

  // A bit for `key`, and for each later key of its draw, that says whether it is kept.
  KW_HOST_DEVICE uint32_t KeptOfDraw(uint32_t row, uint32_t key) const {
    const auto words = Draw(row, key);
    uint32_t bits = 0;
    for (int i = 0; i < kDrawKeys; ++i) bits |= uint32_t{KeepsHalf(words[i / 2], i % 2)} << i;
    return bits >> (key % kGroupKeys / 8 * 2 + key % 2);
  }

  // The same for the keys of its group.
  KW_HOST_DEVICE uint32_t KeptOfGroup(uint32_t row, uint32_t key) const {
    uint32_t bits = 0;
    for (int first = 0; first < 8; first += 2) {
      const uint32_t kept = KeptOfDraw(row, key / kGroupKeys * kGroupKeys + first);
      for (int word = 0; word < 4; ++word) bits |= (kept >> 2 * word & 3) << (8 * word + first);
    }
    return bits >> key % kGroupKeys;
  }

  KW_HOST_DEVICE bool Keeps(uint32_t row, uint32_t key) const {
    return (KeptOfDraw(row, key) & 1) != 0;
  }

 private:
  static constexpr int kRounds = 7;

  uint64_t philox_key_;
  uint32_t threshold_;
  uint32_t batch_;
  uint32_t head_;
};

}  // namespace kernelwire
