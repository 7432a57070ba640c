#pragma once

#include <span>
#include <string>

#include "graph/dim.h"
#include "graph/fault_list.h"
#include "graph/tensor_info.h"

namespace kernelwire {

// Whether the tensor's element count and extent stay within kMaxElements at every size up to
// `maxima`, and, if it is written, whether each element has a place of its own.
bool CheckLayout(const TensorInfo& tensor, bool is_written, Sizes maxima,
                 std::span<const std::string> names, const FaultScope& faults);

}  // namespace kernelwire
