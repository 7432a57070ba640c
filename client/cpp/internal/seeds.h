#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernelwire/v1/service.pb.h"

// A server takes 0 for a seed that a node lacks, so every call would draw the same.
namespace kernelwire::client {

// Gives each node that samples or drops out, and has no seed, a run-time value for one.
void AddMissingSeeds(v1::Graph& graph);

// Removes those values from the inputs that the user sees, and returns their uids.
std::vector<int64_t> TakeSeedInputs(v1::CompileResponse& compiled);

void BindFreshSeeds(std::span<const int64_t> uids, v1::ExecuteRequest& request);

}  // namespace kernelwire::client
