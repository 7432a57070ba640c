#pragma once

#include <string_view>

#include "graph/ir/graph.h"

namespace kernelwire {

// A run-time int64 with a default, whose name starts with this, is a fresh seed: the server draws
// it at random for each call that leaves it unbound, and lists it in no signature. Clients give one
// to each node that samples or drops out and has no seed, which would otherwise be 0 in every call.
inline constexpr std::string_view kFreshSeedPrefix = "kernelwire.fresh_seed.";

inline bool IsFreshSeed(const Graph& graph, TensorId tensor) {
  const TensorInfo& info = graph.tensors()[tensor];
  return info.is_runtime_value && info.value_code && info.type == DataType::kInt64 &&
         graph.descriptor(tensor).name().starts_with(kFreshSeedPrefix);
}

}  // namespace kernelwire
