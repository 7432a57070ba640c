#pragma once

#include <algorithm>
#include <cstdint>

#include "base/portable.h"
#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"

namespace kernelwire::cuda::hopper {

// A call's lengths and offsets, for kernels that do not wait for their check. It clamps bad numbers
// into range, as SequenceCheck::Clamped does, but in the few registers that a producer warp has.
class UncheckedSequences {
 public:
  // Whether offsets count rows, and strides fit 32 bits.
  static bool Reads(const SequenceCheck& check) {
    for (const RaggedRows* ragged : {&check.q, &check.k}) {
      if (ragged->offset_step != 1 || ragged->row_step != 1) return false;
    }
    const auto strides = {check.q.offsets.stride, check.k.offsets.stride, check.q_lens.stride,
                          check.kv_lens.stride, check.q_offset.stride};
    return std::min(strides) >= 0 && std::max(strides) < 1 << 28;
  }

  UncheckedSequences() = default;
  explicit UncheckedSequences(const SequenceCheck& check)
      : present_(check.batch > 0),
        top_left_(check.top_left),
        q_rows_(check.q_rows),
        k_rows_(check.k.rows),
        max_q_len_(check.max_q_len),
        max_kv_len_(check.max_kv_len),
        q_offsets_(check.q.offsets),
        k_offsets_(check.k.offsets),
        q_lens_(check.q_lens),
        kv_lens_(check.kv_lens),
        positions_(check.q_offset) {}

  KW_HOST_DEVICE bool present() const { return present_; }
  KW_HOST_DEVICE bool has_ragged_keys() const { return k_offsets_.bytes != nullptr; }

  // Offsets that decrease give a negative length.
  KW_HOST_DEVICE Sequence At(int32_t batch) const {
    const int32_t k_end = has_ragged_keys() ? k_rows_ : max_kv_len_;
    Sequence sequence;
    sequence.q_begin = q_offsets_.At(batch, 0, 0, q_rows_);
    sequence.q_rows = q_offsets_.At(batch + 1, q_rows_, 0, q_rows_) - sequence.q_begin;
    sequence.kv_begin = k_offsets_.At(batch, 0, 0, k_end);
    const int32_t kv_rows = k_offsets_.At(batch + 1, k_end, 0, k_end) - sequence.kv_begin;
    sequence.q_len = std::min(q_lens_.At(batch, max_q_len_, 0, max_q_len_), sequence.q_rows);
    sequence.kv_len = std::min(kv_lens_.At(batch, max_kv_len_, 0, max_kv_len_), kv_rows);
    sequence.q_position = positions_.At(batch, top_left_ ? 0 : sequence.kv_len - sequence.q_len,
                                        -kMostPosition, kMostPosition);
    return sequence;
  }

 private:
  static constexpr int32_t kMostPosition = (1 << 29) - 1;  // As in AttentionParams.

  // The low 32 bits of each number, which are all of a good one.
  struct LowWords {
    LowWords() = default;
    explicit LowWords(const IndexVector& numbers)
        : bytes(numbers.present() ? static_cast<const char*>(numbers.data) : nullptr),
          stride_bytes(numbers.present() ? BytesOf(numbers.type, numbers.stride) : 0) {}

    KW_HOST_DEVICE int32_t At(uint32_t index, int32_t unset, int32_t min, int32_t max) const {
      const int32_t word =
          bytes != nullptr
              ? *reinterpret_cast<const int32_t*>(bytes + uint64_t{index} * stride_bytes)
              : unset;
      return std::min(std::max(word, min), max);
    }

    const char* bytes = nullptr;
    uint32_t stride_bytes = 0;
  };

  bool present_ = false;
  bool top_left_ = false;
  int32_t q_rows_ = 0;
  int32_t k_rows_ = 0;
  int32_t max_q_len_ = 0;
  int32_t max_kv_len_ = 0;
  LowWords q_offsets_, k_offsets_, q_lens_, kv_lens_, positions_;
};

}  // namespace kernelwire::cuda::hopper
