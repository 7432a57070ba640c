#pragma once

#include "graph/ir/graph.h"
#include "kernelwire/v1/service.pb.h"
#include "server/plan/plan.h"

namespace kernelwire {

// What `variant` runs and why, under the names of `graph`, which has its plan's key.
v1::Explanation Explain(const Graph& graph, const Variant& variant);

}  // namespace kernelwire
