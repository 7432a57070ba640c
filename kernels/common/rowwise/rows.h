#pragma once

// The skeleton of every op that works row by row. An op is written once, for a team of threads
// that share a row: one thread on the CPU, and up to a block on a GPU. A team has
//
//   int rank() and int size();
//   bool stopped(), which is true once nobody wants the result;
//   T Reduce(T value, merge), which merges every member's value and gives each the result.
//
// An op has
//
//   int64_t tasks() and int64_t length(), the elements that each task reads;
//   void Run<Number>(team, task), which holds its numbers as Number.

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

KW_HOST_DEVICE Strip RowOf(const TensorRef& tensor, int64_t row) {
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

// Calls visit(begin) for each of this member's packs of a row.
template <typename Team, typename Visit>
KW_HOST_DEVICE void ForEachPack(const Team& team, int64_t length, Visit visit) {
  const int step = team.size() * kPackSize;
  for (int64_t begin = team.rank() * kPackSize; begin < length && !team.stopped(); begin += step) {
    visit(begin);
  }
}

// Each member runs state = add(state, element, index) over its elements, in order, and then the
// team merges the states.
template <typename Number, typename Team, typename State, typename Add, typename Merge>
KW_HOST_DEVICE State Fold(const Team& team, const Strip& row, State state, Add add, Merge merge) {
  ForEachPack(team, row.length, [&](int64_t begin) {
    const Pack<Number> pack = row.LoadPack<Number>(begin);
    const int count = row.CountFrom(begin);
    for (int i = 0; i < kPackSize; ++i) {
      if (i < count) state = add(state, pack[i], begin + i);
    }
  });
  return team.Reduce(state, merge);
}

// The sum of term(element).
template <typename Real, typename Team, typename Term>
KW_HOST_DEVICE Real Sum(const Team& team, const Strip& row, Term term) {
  return Fold<Real>(
      team, row, Real{0}, [&](Real sum, Real x, int64_t) { return sum + term(x); },
      [](Real x, Real y) { return x + y; });
}

}  // namespace kernelwire
