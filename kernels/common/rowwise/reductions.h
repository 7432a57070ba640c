#pragma once

// The ops that map each row to a number. See kernels/common/rowwise/rows.h. An output with several
// elements per row gets one result for each of that many parts, so that a few long rows can occupy
// a whole device; a second run of the op then finishes the job.

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/common/rowwise/rows.h"
#include "kernels/common/scalar_math.h"

namespace kernelwire {

// The part of an input row that one task reduces, and the output element that it writes.
struct RowPart {
  KW_HOST_DEVICE RowPart(const TensorRef& input, const TensorRef& output, int64_t task) {
    const int64_t parts = output.dim(-1);
    const int64_t length = input.dim(-1);
    const int64_t most = RoundUp(CeilDiv(length, parts), kFragmentSize);
    row = task / parts;
    begin = Min(task % parts * most, length);
    in = RowOf(input, row).Slice(begin, Min(most, length - begin));
    out = RowOf(output, row).Slice(task % parts, 1);
  }

  int64_t row;
  int64_t begin;
  StridedSpan in;
  StridedSpan out;
};

// The identity of max: no number is below it.
template <typename Number>
KW_HOST_DEVICE constexpr Number Bottom() {
  using Limits = std::numeric_limits<Number>;
  return Limits::has_infinity ? -Limits::infinity() : Limits::min();
}

struct ReduceRows {
  enum class Mode : uint8_t { kSum, kMin, kMax, kProduct };

  int64_t tasks() const { return y.volume(); }
  int64_t length() const { return CeilDiv(x.dim(-1), y.dim(-1)); }

  template <typename Number, typename ThreadGroup>
  KW_HOST_DEVICE void Run(const ThreadGroup& group, int64_t task) const {
    const RowPart part(x, y, task);
    const auto merge = [mode = mode](Number u, Number v) -> Number {
      const auto wrapping = static_cast<Wrapping<Number>>(u);
      if (mode == Mode::kSum) return wrapping + v;
      if (mode == Mode::kProduct) return wrapping * v;
      return mode == Mode::kMin ? Min(u, v) : Max(u, v);
    };
    const Number result = Fold<Number>(
        group, part.in, Identity<Number>(),
        [&](Number state, Number v, int64_t) { return merge(state, v); }, merge);
    if (group.rank() != 0) return;
    const bool undefined = std::is_integral_v<Number> && divisor == 0;
    part.out.Store<Number>(0, undefined ? 0 : result / static_cast<Number>(divisor));
  }

  template <typename Number>
  KW_HOST_DEVICE Number Identity() const {
    if (mode == Mode::kMax) return Bottom<Number>();
    if (mode == Mode::kMin) return -(Bottom<Number>() + 1);
    return mode == Mode::kProduct ? 1 : 0;
  }

  TensorRef x;
  TensorRef y;
  Mode mode = Mode::kSum;
  int64_t divisor = 1;                   // Of a mean.
  DataType number = DataType::kFloat32;  // Float32, float64 or int64.
};

// A candidate for argmax. NaN counts as the largest, and the first of equals wins.
template <typename Number, typename Index = int64_t>
struct Candidate {
  // Loses to every element.
  KW_HOST_DEVICE static Candidate None() {
    return {Bottom<Number>(), std::numeric_limits<Index>::max()};
  }

  KW_HOST_DEVICE static Candidate Better(const Candidate& u, const Candidate& v) {
    const bool u_is_nan = std::isnan(u.value);
    const bool v_is_nan = std::isnan(v.value);
    if (u.value == v.value || (u_is_nan && v_is_nan)) return u.index < v.index ? u : v;
    return u.value > v.value || u_is_nan ? u : v;
  }

  Number value;
  Index index;
};

// The best of contender(element, index), or None() for an empty row.
template <typename Element, typename ThreadGroup, typename Contender>
KW_HOST_DEVICE auto BestOf(const ThreadGroup& group, const StridedSpan& row, Contender contender) {
  using Best = std::invoke_result_t<Contender, Element, int64_t>;
  return Fold<Element>(
      group, row, Best::None(),
      [&](Best best, Element v, int64_t index) { return Best::Better(best, contender(v, index)); },
      [](Best u, Best v) { return Best::Better(u, v); });
}

// Elements past the end read as Bottom().
template <typename Number>
KW_HOST_DEVICE Fragment<Number> LoadPadded(const StridedSpan& row, int64_t begin) {
  Fragment<Number> fragment = row.LoadFragment<Number>(begin);
  if (const int count = row.CountFrom(begin); count < kFragmentSize) {
    ForEachIndex([&](int i) { fragment[i] = i < count ? fragment[i] : Bottom<Number>(); });
  }
  return fragment;
}

// NaN if any is.
template <typename Number, size_t kCount>
KW_HOST_DEVICE Number LargestOf(const std::array<Number, kCount>& values) {
  Number largest = values[0];
  ForEachIndex<kCount - 1>([&](int i) { largest = Max(largest, values[i + 1]); });
  return largest;
}

// Where `largest`, which is LargestOf(values), first occurs.
template <typename Number, size_t kCount>
KW_HOST_DEVICE int PlaceOf(Number largest, const std::array<Number, kCount>& values) {
  int place = 0;
  ForEachIndex<kCount>([&](int from_end) {
    const int i = static_cast<int>(kCount) - 1 - from_end;
    if (values[i] == largest || std::isnan(values[i])) place = i;
  });
  return place;
}

// Each member finds its best fragment, and only then the place in it. load(begin) gives a fragment,
// padded with Bottom().
template <typename Number, typename ThreadGroup, typename Load>
KW_HOST_DEVICE Candidate<Number> FirstLargest(const ThreadGroup& group, int64_t length, Load load) {
  using Best = Candidate<Number>;
  Best best = Best::None();
  ForEachFragment(group, length, [&](int64_t begin) {
    best = Best::Better(best, {LargestOf(load(begin)), begin});
  });
  if (best.index < length) best.index += PlaceOf(best.value, load(best.index));
  return group.Reduce(best, [](Best u, Best v) { return Best::Better(u, v); });
}

// An empty row, or part, gives 0.
struct ArgmaxRows {
  int64_t tasks() const { return indices.volume(); }
  int64_t length() const {
    return finalists.present() ? finalists.dim(-1) : CeilDiv(x.dim(-1), indices.dim(-1));
  }

  template <typename Number, typename ThreadGroup>
  KW_HOST_DEVICE void Run(const ThreadGroup& group, int64_t task) const {
    const RowPart part(x, indices, task);
    int64_t index = 0;
    if (part.in.length > 0 && finalists.present()) {
      index = BestOf<int64_t>(group, RowOf(finalists, part.row), [&](int64_t finalist, int64_t) {
                return Candidate<Number>{part.in.Load<Number>(finalist), finalist};
              }).index;
    } else if (part.in.length > 0) {
      const auto load = [&](int64_t begin) { return LoadPadded<Number>(part.in, begin); };
      index = part.begin + FirstLargest<Number>(group, part.in.length, load).index;
    }
    if (group.rank() == 0) part.out.Store(0, index);
  }

  TensorRef x;
  TensorRef finalists;  // If present, the only indices to look at: those of an earlier run.
  TensorRef indices;
  DataType number = DataType::kFloat32;  // Float32, float64 or int64.
};

}  // namespace kernelwire
