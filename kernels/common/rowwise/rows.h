#pragma once

// The skeleton of every op that works row by row. An op is written once, for a group of threads
// that share a row: one thread on the CPU, and up to a cluster on a GPU. A group has
//
//   int rank() and int size();
//   bool stopped(), which is true once nobody wants the result;
//   T Reduce(T value, merge), which merges every member's value and gives each the result.
//
// An op has
//
//   int64_t tasks() and int64_t length(), the elements that each task reads;
//   void Run<Number>(group, task), which holds its numbers as Number.

#include <cstdint>

#include "kernels/common/fragment.h"
#include "kernels/common/tensor_ref.h"

namespace kernelwire {

// A tensor's rows run along its last dimension.
inline int64_t RowCount(const TensorRef& tensor) {
  int64_t rows = 1;
  for (int axis = 0; axis < tensor.rank - 1; ++axis) rows *= tensor.dims[axis];
  return rows;
}

KW_HOST_DEVICE StridedSpan RowOf(const TensorRef& tensor, int64_t row) {
  int64_t offset = 0;
  for (int axis = tensor.rank - 2; axis > 0; --axis) {
    offset += row % tensor.dims[axis] * tensor.strides[axis];
    row /= tensor.dims[axis];
  }
  offset += row * tensor.strides[0];
  return {.data = tensor.data,
          .type = tensor.type,
          .offset = offset,
          .stride = tensor.stride(-1),
          .length = tensor.dim(-1)};
}

// Calls visit(begin) for each of this member's fragments of a row.
template <typename ThreadGroup, typename Visit>
KW_HOST_DEVICE void ForEachFragment(const ThreadGroup& group, int64_t length, Visit visit) {
  const int step = group.size() * kFragmentSize;
  for (int64_t begin = group.rank() * kFragmentSize; begin < length && !group.stopped();
       begin += step) {
    visit(begin);
  }
}

// Each member runs state = add(state, element, index) over its elements, in order, and then the
// group merges the states.
template <typename Number, typename ThreadGroup, typename State, typename Add, typename Merge>
KW_HOST_DEVICE State Fold(const ThreadGroup& group, const StridedSpan& row, State state, Add add,
                          Merge merge) {
  ForEachFragment(group, row.length, [&](int64_t begin) {
    const Fragment<Number> fragment = row.LoadFragment<Number>(begin);
    const int count = row.CountFrom(begin);
    for (int i = 0; i < kFragmentSize; ++i) {
      if (i < count) state = add(state, fragment[i], begin + i);
    }
  });
  return group.Reduce(state, merge);
}

// The sum of term(element).
template <typename Real, typename ThreadGroup, typename Term>
KW_HOST_DEVICE Real Sum(const ThreadGroup& group, const StridedSpan& row, Term term) {
  return Fold<Real>(
      group, row, Real{0}, [&](Real sum, Real x, int64_t) { return sum + term(x); },
      [](Real x, Real y) { return x + y; });
}

}  // namespace kernelwire
