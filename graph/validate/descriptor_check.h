#pragma once

#include <cstdint>

#include "graph/validate/fault_list.h"
#include "kernelwire/v1/tensor.pb.h"

namespace kernelwire {

// The most elements that a tensor may hold or span. Counts of its bytes or bits cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 56;

inline bool IsByValue(const v1::Tensor& tensor) {
  return tensor.has_value() || tensor.is_runtime_value();
}
inline int64_t AlignmentOf(const v1::Tensor& tensor) {
  return tensor.has_alignment() ? tensor.alignment() : 16;
}
inline int64_t RaggedMultiplierOf(const v1::Tensor& tensor) {
  return tensor.has_ragged_offset_multiplier() ? tensor.ragged_offset_multiplier() : 1;
}

// Checks what holds for a descriptor whatever graph it is in. Returns false if a fault leaves its
// type, dims or strides in doubt, so that further checks of them would only repeat it.
bool CheckDescriptor(const v1::Tensor& tensor, const FaultScope& faults);

}  // namespace kernelwire
