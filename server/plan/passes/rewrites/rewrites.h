#pragma once

// Replaces what a graph spells out in small ops, such as attention or a norm, by the op that we
// have for it. A matcher works backwards from a result. See pattern.h for its vocabulary.

#include <functional>
#include <optional>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "graph/ir/graph.h"
#include "server/plan/ir/program.h"
#include "server/plan/passes/rewrites/emitter.h"
#include "server/plan/passes/rewrites/pattern.h"

namespace kernelwire {
namespace rewrites {

// Another way to compute one value.
struct Rewrite {
  std::string_view name;  // For `explain`.
  ValueIds reads;
  // The intermediate farthest from the result that the rewrite saves. If an output or another
  // reader needs it, or anything that follows from it, the graph stays as it is.
  ValueId saved = 0;
  // Gives the node that writes the value.
  std::function<v1::Node(Emitter&)> emit;
};

std::optional<Rewrite> MatchAttention(const Pattern& pattern, ValueId result);
std::optional<Rewrite> MatchScaledQueries(const Pattern& pattern, ValueId result);
std::optional<Rewrite> MatchNorm(const Pattern& pattern, ValueId result);
std::optional<Rewrite> MatchGelu(const Pattern& pattern, ValueId result);
std::optional<Rewrite> MatchSwish(const Pattern& pattern, ValueId result);
std::optional<Rewrite> MatchRope(const Pattern& pattern, ValueId result);

}  // namespace rewrites

// By the last node that each replaces.
using Rewrites = absl::flat_hash_map<NodeId, rewrites::Rewrite>;

// Before layouts, so that the views inside a pattern cause no copies. It empties the instructions
// that are replaced, and moves none. The last of each pattern keeps the reads and the write.
Rewrites FindRewrites(const Graph& graph, Program& program);

// After layouts, which take each instruction for a node. Puts the new instructions in.
void EmitRewrites(const Rewrites& found, Program& program);

}  // namespace kernelwire
