#pragma once

// What a grouped matmul computes, for every kernel on both devices. A pair is one slot of one
// token, numbered token * slots + slot. It has a row of a, a group and a row of c.

#include <cstdint>

#include "kernels/common/data_fault.h"
#include "kernels/common/matmul.h"
#include "kernels/common/rowwise/rows.h"

namespace kernelwire {

struct GroupedMatmulArgs {
  KW_HOST_DEVICE int64_t slots() const { return groups.dims[1]; }
  KW_HOST_DEVICE int64_t pairs() const { return groups.dims[0] * slots(); }
  KW_HOST_DEVICE int64_t count() const { return b.values.dims[0]; }
  KW_HOST_DEVICE int64_t k() const { return b.values.dims[1]; }
  KW_HOST_DEVICE int64_t n() const { return b.values.dims[2]; }

  // A bad id fails the call and counts as 0, so that no row of c keeps stale bytes.
  KW_HOST_DEVICE int64_t GroupOf(int64_t pair) const {
    const int64_t group = LoadIndex(groups.data, groups.type, OffsetOf(groups, pair));
    return faults.Check(IndexKind::kIndex, group, 0, count() - 1) ? group : 0;
  }

  KW_HOST_DEVICE StridedSpan Input(int64_t pair) const { return RowIn(a, pair); }

  KW_HOST_DEVICE ScaledMatrix Weights(int64_t group) const {
    return ScaledMatrix::Of(b, b.values, group);
  }

  // Adds the bias to a pair's accumulators from `column` on, rounds them once and stores them.
  template <typename Real>
  KW_HOST_DEVICE void Write(int64_t pair, int64_t group, int64_t column,
                            Fragment<Real> accumulators) const {
    if (bias.present()) {
      const Fragment<Real> addends = RowOf(bias, group).LoadFragment<Real>(column);
      ForEachIndex([&](int i) { accumulators[i] += addends[i]; });
    }
    RowIn(c, pair).StoreFragment(column, accumulators);
  }

  TensorRef a;                                     // [tokens, slots or 1, k].
  ScaledTensor b;                                  // [count, k, n].
  TensorRef groups;                                // [tokens, slots].
  TensorRef bias;                                  // [count, n], or absent.
  TensorRef c;                                     // [tokens, slots, n], of whole bytes.
  DataType accumulator_type = DataType::kFloat32;  // Float32 or float64.
  FaultSink faults;

 private:
  KW_HOST_DEVICE int64_t OffsetOf(const TensorRef& tensor, int64_t pair) const {
    const int64_t slot = tensor.dims[1] == 1 ? 0 : pair % slots();
    return pair / slots() * tensor.strides[0] + slot * tensor.strides[1];
  }

  KW_HOST_DEVICE StridedSpan RowIn(const TensorRef& tensor, int64_t pair) const {
    return {.data = tensor.data,
            .type = tensor.type,
            .offset = OffsetOf(tensor, pair),
            .stride = tensor.strides[2],
            .length = tensor.dims[2]};
  }
};

}  // namespace kernelwire
