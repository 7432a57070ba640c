#pragma once

#include <optional>
#include <string>

#include "graph/ir/graph.h"

namespace kernelwire {

// Hashes all that a plan may depend on, which leaves out names and uids.
std::string PlanKeyOf(const Graph& graph, std::optional<SymbolId> batch_symbol);

}  // namespace kernelwire
