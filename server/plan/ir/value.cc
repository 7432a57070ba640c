#include "server/plan/ir/value.h"

#include <cstdint>

#include "server/plan/ir/strides.h"

namespace kernelwire {

bool Value::IsContiguous() const {
  Dim expected = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (dims[axis] == 1) continue;
    if (strides[axis] != expected) return false;
    expected = expected * dims[axis];
  }
  return true;
}

bool Value::HasAlignedRows(int64_t bytes) const {
  if (alignment_bytes % bytes != 0 || (dim(-1) != 1 && stride(-1) != 1)) return false;
  for (int axis = 0; axis < rank() - 1; ++axis) {
    if (dims[axis] != 1 && !FillsMultipleOf(bytes, type, strides[axis])) return false;
  }
  return true;
}

}  // namespace kernelwire
