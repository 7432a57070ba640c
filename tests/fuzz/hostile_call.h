#pragma once

#include <optional>
#include <vector>

#include "graph/ir/graph.h"
#include "kernelwire/v1/service.pb.h"
#include "tests/fuzz/random.h"

namespace kernelwire::fuzz {

// A call of a graph whose data is plausible but for a few values, so that it gets into the kernels.
struct HostileCall {
  // Tensors to make resident, without a lease yet.
  std::vector<v1::UploadRequest> uploads;
  // Without its plan. Its bindings to resident tensors are in the order of `uploads`, without ids.
  v1::ExecuteRequest request;
};

// Nothing if no sizes were found at which the graph is valid and quick to run.
std::optional<HostileCall> MakeHostileCall(const Graph& graph, Random& random);

}  // namespace kernelwire::fuzz
