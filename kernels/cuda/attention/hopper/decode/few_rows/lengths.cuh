#pragma once

#include <cstdint>

#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/hopper/pipeline.cuh"

namespace kernelwire::cuda::hopper::few_rows {

// SequenceCheck::Clamped without a branch, and with all its loads in flight at once. It reads only
// the low half of an int64: one that needs more fails its call anyway.
class Lengths {
 public:
  static bool CanRead(const SequenceCheck& check) {
    const auto counts_rows = [](const RaggedRows& ragged) {
      return ragged.offset_step == 1 && ragged.row_step == 1;
    };
    return check.batch > 0 && counts_rows(check.q) && counts_rows(check.k);
  }

  explicit Lengths(const SequenceCheck& check)
      : q_offsets_(check.q.offsets),
        kv_offsets_(check.k.offsets),
        q_lens_(check.q_lens),
        kv_lens_(check.kv_lens),
        q_positions_(check.q_offset),
        q_rows_(check.q_rows),
        kv_rows_(check.k.present() ? check.k.rows : check.max_kv_len) {}

  CUTE_DEVICE Sequence Of(const SequenceCheck& check, uint32_t batch) const {
    const uint32_t q_begin = q_offsets_.At(batch, 0);
    const uint32_t q_end = q_offsets_.At(batch + 1, q_rows_);
    const uint32_t kv_begin = kv_offsets_.At(batch, 0);
    const uint32_t kv_end = kv_offsets_.At(batch + 1, kv_rows_);
    const uint32_t q_len = q_lens_.At(batch, ~0U);
    const uint32_t kv_len = kv_lens_.At(batch, ~0U);
    const int position = q_positions_.At(batch, 0);

    Sequence sequence;
    sequence.q_begin = min(q_begin, q_rows_);
    sequence.kv_begin = min(kv_begin, kv_rows_);
    sequence.q_len = min(static_cast<int>(min(q_end, q_rows_)) - sequence.q_begin,
                         static_cast<int>(min(q_len, static_cast<uint32_t>(check.max_q_len))));
    sequence.kv_len = min(static_cast<int>(min(kv_end, kv_rows_)) - sequence.kv_begin,
                          static_cast<int>(min(kv_len, static_cast<uint32_t>(check.max_kv_len))));
    sequence.q_position = q_positions_.data != nullptr || check.top_left
                              ? min(max(position, -kMaxQueryOffset), kMaxQueryOffset)
                              : sequence.kv_len - sequence.q_len;
    return sequence;
  }

 private:
  struct Vector {
    explicit Vector(const IndexVector& vector)
        : data(vector.present() ? static_cast<const char*>(vector.data) : nullptr),
          stride_bytes(vector.present() ? BytesOf(vector.type, vector.stride) : 0) {}

    CUTE_DEVICE uint32_t At(uint32_t index, uint32_t unset) const {
      asm volatile("{ .reg .pred p; setp.ne.u64 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
                   : "+r"(unset)
                   : "l"(data + index * stride_bytes), "l"(data));
      return unset;
    }

    const char* data;
    int64_t stride_bytes;
  };

  Vector q_offsets_;
  Vector kv_offsets_;
  Vector q_lens_;
  Vector kv_lens_;
  Vector q_positions_;
  uint32_t q_rows_;
  uint32_t kv_rows_;
};

}  // namespace kernelwire::cuda::hopper::few_rows
