#pragma once

// Cumulative sums along rows, as a reduce-then-scan. A row is cut into segments of a fixed length,
// and each segment is one item of work:
//
//   x         1 2 | 3 4 | 5 6
//   totals      3 |   7 |  11     SumSegments
//   carries     0 |   3 |  10     the exclusive running sum of the totals, by the same method
//   y         1 3 | 6 10| 15 21   ScanSegments
//
// So the order of the additions depends on an element's index alone: not on the device, the number
// of threads or the other rows. Number is double, or int64_t, whose sums wrap around.

#include <cstdint>

#include "kernels/common/rowwise/rows.h"

namespace kernelwire {

// Numbers the segments of a tensor's rows, so that neighbouring items read neighbouring memory.
class RowSegments {
 public:
  static constexpr int64_t kLength = 32;

  // With `reverse`, a row starts at its last element.
  RowSegments(const TensorRef& x, bool reverse)
      : rows_(RowCount(x)),
        per_row_(CeilDiv(x.dim(-1), kLength)),
        rows_vary_fastest_(x.stride(-1) > 1),
        reverse_(reverse) {}

  int64_t count() const { return rows_ * per_row_; }

  // The item's elements in a tensor with x's dimensions.
  KW_HOST_DEVICE StridedSpan Segment(const TensorRef& tensor, int64_t item) const {
    StridedSpan row = RowOf(tensor, Row(item));
    if (reverse_) {
      row.offset += (row.length - 1) * row.stride;
      row.stride = -row.stride;
    }
    const int64_t begin = Index(item) * kLength;
    const int64_t left = row.length - begin;
    return row.Slice(begin, left < kLength ? left : kLength);
  }

  // The item's element in a tensor with one for each segment.
  KW_HOST_DEVICE StridedSpan Element(const TensorRef& tensor, int64_t item) const {
    return RowOf(tensor, Row(item)).Slice(Index(item), 1);
  }

 private:
  KW_HOST_DEVICE int64_t Row(int64_t item) const {
    return rows_vary_fastest_ ? item % rows_ : item / per_row_;
  }
  KW_HOST_DEVICE int64_t Index(int64_t item) const {
    return rows_vary_fastest_ ? item / rows_ : item % per_row_;
  }

  int64_t rows_;
  int64_t per_row_;
  bool rows_vary_fastest_;
  bool reverse_;
};

template <typename Number>
KW_HOST_DEVICE Number WrappingAdd(Number u, Number v) {
  return static_cast<Number>(static_cast<Wrapping<Number>>(u) + static_cast<Wrapping<Number>>(v));
}

template <typename Number>
struct SumSegments {
  int64_t items() const { return segments.count(); }

  KW_HOST_DEVICE void operator()(int64_t item) const {
    const StridedSpan in = segments.Segment(x, item);
    Number sum = 0;
    for (int64_t i = 0; i < in.length; ++i) sum = WrappingAdd(sum, in.Load<Number>(i));
    segments.Element(totals, item).Store(0, sum);
  }

  RowSegments segments;
  TensorRef x;
  TensorRef totals;
};

template <typename Number>
struct ScanSegments {
  int64_t items() const { return segments.count(); }

  KW_HOST_DEVICE void operator()(int64_t item) const {
    const StridedSpan in = segments.Segment(x, item);
    const StridedSpan out = segments.Segment(y, item);
    Number sum = 0;
    if (carries.present()) {
      const StridedSpan carry = segments.Element(carries, item);
      sum = carry.Load<Number>(0);
    }
    for (int64_t i = 0; i < in.length; ++i) {
      const Number next = WrappingAdd(sum, in.Load<Number>(i));
      out.Store(i, exclusive ? sum : next);
      sum = next;
    }
  }

  RowSegments segments;
  TensorRef x;
  TensorRef carries;  // The sum of all that comes before each segment. Absent, a row has only one.
  TensorRef y;        // May be x.
  bool exclusive = false;
};

}  // namespace kernelwire
