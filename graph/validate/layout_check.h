#pragma once

#include <span>
#include <string>

#include "graph/ir/dim.h"
#include "graph/ir/tensor_info.h"
#include "graph/validate/fault_list.h"

namespace kernelwire {

// Whether the tensor's element count and extent stay within kMaxElements at every size up to
// `maxima`, and, if it is written, whether each element has a place of its own.
bool CheckLayout(const TensorInfo& tensor, bool is_written, Sizes maxima,
                 std::span<const std::string> names, const FaultScope& faults);

}  // namespace kernelwire
