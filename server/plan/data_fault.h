#pragma once

#include "absl/status/status.h"
#include "graph/ir/graph.h"
#include "kernels/common/data_fault.h"

namespace kernelwire {

// The error for what a run of `graph` left in its status block. OK if that is no fault.
absl::Status DescribeFault(const Graph& graph, const DataFault& fault);

}  // namespace kernelwire
