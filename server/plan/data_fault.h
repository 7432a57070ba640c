#pragma once

#include "absl/status/status.h"
#include "graph/ir/graph.h"
#include "kernels/common/data_fault.h"

namespace kernelwire {

// Turns the fault that a kernel reported, such as an index out of range, into an error in the names
// of `graph`. OK if no kernel reported one.
absl::Status DescribeFault(const Graph& graph, const DataFault& fault);

}  // namespace kernelwire
