#pragma once

#include <algorithm>
#include <cstdint>

#include "base/element.h"
#include "kernels/common/attention/params.h"
#include "kernels/common/data_fault.h"

namespace kernelwire {

// Leaves room in 32 bits to add a row, a tile's overhang and a window.
inline constexpr int32_t kMaxQueryOffset = 1 << 28;

// int32 or int64 numbers in tensor data. Absent if it has no type.
struct IndexVector {
  const void* data = nullptr;
  DataType type = DataType::kUnset;
  int64_t stride = 0;

  KW_HOST_DEVICE bool present() const { return type != DataType::kUnset; }
  KW_HOST_DEVICE int64_t operator[](int64_t index) const {
    return LoadIndex(data, type, index * stride);
  }
};

// A ragged tensor's offsets. Every `offset_step` units are `row_step` rows.
struct RaggedRows {
  IndexVector offsets;
  int64_t offset_step = 1;
  int64_t row_step = 1;
  int32_t rows = 0;

  KW_HOST_DEVICE bool present() const { return offsets.present(); }
  // The first row of sequence `index`, once Check has passed.
  KW_HOST_DEVICE int32_t operator[](int64_t index) const {
    return static_cast<int32_t>(offsets[index] / offset_step * row_step);
  }

  // The same for any offset, within the tensor.
  KW_HOST_DEVICE int32_t Clamped(int64_t index) const {
    const auto offset = static_cast<uint64_t>(offsets[index]);
    const uint64_t steps = offset_step == 1 ? offset : offset / offset_step;
    return static_cast<int32_t>(std::min<uint64_t>(steps * row_step, rows));
  }

  // Whether offset `index` is in order and at the start of a row.
  KW_HOST_DEVICE bool Check(int64_t index, const FaultSink& faults) const {
    if (!present()) return true;
    const int64_t offset = offsets[index];
    if (index == 0) return faults.Check(IndexKind::kOffset, offset, 0, 0);
    const int64_t last = rows / row_step * offset_step;
    const int64_t previous = offsets[index - 1];
    const int64_t first = previous >= 0 && previous <= last ? previous : 0;
    const int64_t row_start = offset - offset % offset_step;
    return faults.Check(IndexKind::kOffset, offset, first, last) &&
           faults.Check(IndexKind::kOffset, offset, row_start, row_start);
  }
};

// Validates a call's lengths, offsets and page table, which are the client's data, and turns them
// into Sequences that kernels can trust. A bad value is reported, and its sequence gets no queries
// and no keys. Each row of a ragged o always belongs to exactly one sequence.
struct SequenceCheck {
  int32_t batch = 0;
  int32_t q_rows = 0;  // As in AttentionParams.
  int32_t max_q_len = 0;
  int32_t max_kv_len = 0;
  bool top_left = false;

  IndexVector q_lens, kv_lens, q_offset;
  RaggedRows q, o, k, v;  // Those of o and v only have to agree with those of q and k.

  const int32_t* page_table = nullptr;
  int32_t max_pages = 0;
  int32_t pages = 0;
  int32_t page_size = 0;

  FaultSink faults;
  Sequence* sequences = nullptr;  // The result, by batch index.

  // Checks every `step`th ragged offset from `first` on.
  KW_HOST_DEVICE bool CheckOffsets(int64_t first, int64_t step) const {
    if (!q.present() && !k.present()) return true;
    for (int64_t index = first; index <= batch; index += step) {
      if (!CheckPair(q, o, index) || !CheckPair(k, v, index)) return false;
    }
    return true;
  }

  // `offsets_are_good` is whether CheckOffsets passed for all of them.
  KW_HOST_DEVICE Sequence Describe(int64_t index, bool offsets_are_good) const {
    const bool is_last = index + 1 == batch;
    if (!offsets_are_good) return {.q_rows = !q.present() || is_last ? q_rows : 0};

    Sequence sequence{.q_rows = q_rows};
    int64_t q_room = q_rows;
    int64_t kv_room = max_kv_len;
    if (q.present()) {
      sequence.q_begin = q[index];
      q_room = q[index + 1] - sequence.q_begin;
      sequence.q_rows = is_last ? q_rows - sequence.q_begin : static_cast<int32_t>(q_room);
    }
    if (k.present()) {
      sequence.kv_begin = k[index];
      kv_room = k[index + 1] - sequence.kv_begin;
    }
    return WithLengths(index, sequence, q_room, kv_room);
  }

  // The same, for a call in which nothing is ragged.
  KW_HOST_DEVICE Sequence DescribePadded(int64_t index) const {
    return WithLengths(index, {.q_rows = q_rows}, q_rows, max_kv_len);
  }

  // A faster Describe, which clamps bad numbers into range instead of reporting them. Offsets that
  // decrease give a negative length.
  KW_HOST_DEVICE Sequence Clamped(int64_t index) const {
    const auto read = [index](const IndexVector& numbers, int32_t unset, int32_t min, int32_t max) {
      if (!numbers.present()) return unset;
      return static_cast<int32_t>(std::min<int64_t>(std::max<int64_t>(numbers[index], min), max));
    };
    Sequence sequence{.q_rows = q_rows};
    int32_t kv_room = max_kv_len;
    if (q.present()) [[unlikely]] {
      sequence.q_begin = q.Clamped(index);
      sequence.q_rows = q.Clamped(index + 1) - sequence.q_begin;
    }
    if (k.present()) [[unlikely]] {
      sequence.kv_begin = k.Clamped(index);
      kv_room = std::min(k.Clamped(index + 1) - sequence.kv_begin, kv_room);
    }
    const int32_t q_room = std::min(sequence.q_rows, max_q_len);
    sequence.q_len = read(q_lens, q_room, 0, q_room);
    sequence.kv_len = read(kv_lens, kv_room, 0, kv_room);
    sequence.q_position = read(q_offset, top_left ? 0 : sequence.kv_len - sequence.q_len,
                               -kMaxQueryOffset, kMaxQueryOffset);
    return sequence;
  }

  // Checks every `step`th of the pages that `kv_len` reaches, from `first` on.
  KW_HOST_DEVICE bool CheckPages(int64_t index, int32_t kv_len, int32_t first, int32_t step) const {
    if (page_table == nullptr || kv_len == 0) return true;
    const int32_t* table = page_table + index * max_pages;
    const int32_t used = CeilDiv(kv_len, page_size);
    // A loop without a branch keeps many loads in flight.
    int32_t lowest = 0;
    int32_t highest = -1;
    for (int32_t entry = first; entry < used; entry += step) {
      lowest = table[entry] < lowest ? table[entry] : lowest;
      highest = table[entry] > highest ? table[entry] : highest;
    }
    return first >= used ||
           faults.Check(IndexKind::kPage, lowest < 0 ? lowest : highest, 0, pages - 1);
  }

  KW_HOST_DEVICE void Store(int64_t index, Sequence sequence, bool pages_are_good) const {
    if (!pages_are_good) sequence.q_len = sequence.kv_len = 0;
    sequences[index] = sequence;
  }

 private:
  KW_HOST_DEVICE Sequence WithLengths(int64_t index, Sequence sequence, int64_t q_room,
                                      int64_t kv_room) const {
    const int64_t q_len = q_lens.present() ? q_lens[index] : q_room;
    const int64_t kv_len = kv_lens.present() ? kv_lens[index] : kv_room;
    if (!CheckLength(q_len, q_room, max_q_len) || !CheckLength(kv_len, kv_room, max_kv_len)) {
      return sequence;
    }
    int64_t position = top_left ? 0 : kv_len - q_len;
    if (q_offset.present()) {
      position = q_offset[index];
      if (!faults.Check(IndexKind::kPosition, position, -kMaxQueryOffset, kMaxQueryOffset)) {
        return sequence;
      }
    }
    sequence.q_len = static_cast<int32_t>(q_len);
    sequence.kv_len = static_cast<int32_t>(kv_len);
    sequence.q_position = static_cast<int32_t>(position);
    return sequence;
  }

  KW_HOST_DEVICE bool CheckPair(const RaggedRows& leader, const RaggedRows& follower,
                                int64_t index) const {
    if (!leader.Check(index, faults) || !follower.Check(index, faults)) return false;
    return !leader.present() || !follower.present() ||
           faults.Check(IndexKind::kOffset, follower[index], leader[index], leader[index]);
  }

  KW_HOST_DEVICE bool CheckLength(int64_t length, int64_t room, int64_t limit) const {
    return faults.Check(IndexKind::kLength, length, 0, room < limit ? room : limit);
  }
};

}  // namespace kernelwire
