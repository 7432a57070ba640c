#pragma once

#include "kernelwire/v1/graph.pb.h"

namespace kernelwire::client {

// Gives each node that samples or drops out, and has no seed, a fresh seed, which the server draws
// in every call. See graph/ir/fresh_seed.h.
void AddMissingSeeds(v1::Graph& graph);

}  // namespace kernelwire::client
