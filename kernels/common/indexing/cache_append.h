#pragma once

#include <cstdint>

#include "kernels/common/broadcast_ref.h"
#include "kernels/common/data_fault.h"
#include "kernels/common/fragment.h"
#include "kernels/common/indexing/extent.h"

namespace kernelwire {

// Finds the sequence that each row of a ragged tensor belongs to.
struct RowLocator {
  // Where a row is. A sequence of -1 means in none.
  struct Place {
    int64_t sequence = -1;
    int64_t row = 0;
    int64_t rows = 0;  // Of the sequence.
  };

  // Returns a place in bounds even if the offsets are bad. Check() reports bad offsets.
  KW_HOST_DEVICE Place Find(int64_t row) const {
    if (batch == 0) return {};
    const int64_t offset = row * row_stride / multiplier;
    int64_t low = 0;
    for (int64_t high = batch; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (offsets.Index({middle}) <= offset ? low : high) = middle;
    }
    const int64_t begin = offsets.Index({low});
    const int64_t end = offsets.Index({low + 1});
    if (begin < 0 || begin > offset || end <= offset || end > largest_offset) return {};
    const int64_t first_row = begin * multiplier / row_stride;
    return {
        .sequence = low, .row = row - first_row, .rows = end * multiplier / row_stride - first_row};
  }

  // Checks offset number `index`.
  KW_HOST_DEVICE void Check(int64_t index, const FaultSink& faults) const {
    const int64_t offset = offsets.Index({index});
    const int64_t previous = index == 0 ? 0 : offsets.Index({index - 1});
    if (previous < 0 || previous > largest_offset) return;  // That one's own check reports it.
    if (!faults.Check(IndexKind::kOffset, offset, previous, index == 0 ? 0 : largest_offset))
      return;
    // An offset inside a row should have been the row's start.
    const int64_t row_start = offset * multiplier / row_stride * row_stride / multiplier;
    faults.Check(IndexKind::kOffset, offset, row_start, row_start);
  }

  BroadcastRef<1> offsets;  // Absent for a tensor that is not ragged.
  int64_t batch = 0;
  int64_t multiplier = 1;
  int64_t row_stride = 1;  // Positive.
  int64_t largest_offset = 0;
};

// An item is a fragment of one head of one new row. After those, each of a ragged tensor's offsets
// is an item that checks it.
template <typename Real>
struct CacheAppend {
  int64_t items() const { return Fragments() + (ragged.offsets.present() ? ragged.batch + 1 : 0); }

  KW_HOST_DEVICE bool writes_float32() const { return cache.type == DataType::kFloat32; }

  KW_HOST_DEVICE void operator()(int64_t item) const {
    if (item >= Fragments()) return ragged.Check(item - Fragments(), faults);
    const int64_t column = fragments_per_head.Take(item) * kFragmentSize;
    const int64_t head = heads.Take(item);
    const int64_t row = row_items.Take(item) * (runs_along_rows ? kFragmentSize : 1);
    const FragmentLoad<Real> load(SpanOf(values, {item, row, head, column}, rows - row));

    const RowLocator::Place place =
        ragged.offsets.present() ? ragged.Find(row) : RowLocator::Place{item, row, rows};
    if (place.sequence < 0) return;
    const int64_t start = positions.Index({place.sequence});
    const int64_t length = lengths.present() ? lengths.Index({place.sequence}) : place.rows;
    if (!faults.Check(IndexKind::kLength, length, 0, place.rows) || place.row >= length) return;
    if (!faults.Check(IndexKind::kPosition, start, 0, capacity - length)) return;

    int64_t outer = place.sequence;
    int64_t slot = start + place.row;
    if (page_table.present()) {
      outer = page_table.Index({place.sequence, slot / page_size});
      slot %= page_size;
      if (!faults.Check(IndexKind::kPage, outer, 0, pages - 1)) return;
    }

    Fragment<Real> fragment = load.Get();
    if (scale.present()) {
      const Real divisor = scale.Number<Real>({head});
      ForEachIndex([&](int i) { fragment[i] /= divisor; });
    }
    // A cast to FP8 would store a NaN or an infinity, which spoils every later token.
    const bool saturates = scale.present() || IsOcpFp8(cache.type);
    SpanOf(cache, {outer, slot, head, column}, length - place.row)
        .StoreFragment(0, fragment, saturates ? Overflow::kSaturate : Overflow::kAsCast);
  }

  KW_HOST_DEVICE int64_t Fragments() const {
    return sequences * row_items.size() * heads.size() * fragments_per_head.size();
  }

  KW_HOST_DEVICE StridedSpan SpanOf(const BroadcastRef<4>& tensor,
                                    const BroadcastRef<4>::Coordinates& at,
                                    int64_t rows_left) const {
    StridedSpan span = tensor.SpanAt(at, head_dim);
    if (runs_along_rows) {
      span.stride = tensor.strides[1];
      span.length = rows_left;
    }
    return span;
  }

  BroadcastRef<4> cache;       // [batch or pages, capacity or page_size, heads, head_dim].
  BroadcastRef<4> values;      // [sequences, rows, heads, head_dim]; one sequence if ragged.
  BroadcastRef<1> positions;   // [batch].
  BroadcastRef<1> lengths;     // Optional. [batch].
  BroadcastRef<2> page_table;  // Optional. [batch, capacity / page_size].
  BroadcastRef<1> scale;       // Optional. [heads].
  RowLocator ragged;
  int64_t sequences = 0;
  int64_t rows = 0;
  // Whether a fragment is instead the only column of eight rows. They are dense, and not ragged.
  bool runs_along_rows = false;
  Extent row_items;
  Extent heads;
  Extent fragments_per_head;
  int64_t head_dim = 0;
  int64_t capacity = 0;  // The rows that one sequence can have in the cache.
  int64_t pages = 0;
  int64_t page_size = 0;
  FaultSink faults;
};

}  // namespace kernelwire
