#include "server/plan/step.h"

#include <cstddef>

namespace kernelwire {

TensorRef StepContext::operator[](ValueId value) const {
  const Value& layout = values_[value];
  const Placement& placement = placements_[value];
  std::byte* storage = placement.tensor
                           ? static_cast<std::byte*>(invocation_.tensors[*placement.tensor])
                           : invocation_.workspace + placement.offset_bytes;

  TensorRef tensor = {.data = storage + BytesOf(layout.type, Evaluate(placement.offset_elements)),
                      .type = layout.type,
                      .rank = layout.rank()};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.dims[axis] = Evaluate(layout.dims[axis]);
    tensor.strides[axis] = Evaluate(layout.strides[axis]);
  }
  return tensor;
}

}  // namespace kernelwire
