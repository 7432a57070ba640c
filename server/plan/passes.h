#pragma once

// The passes that do not depend on sizes or on the device, in the order in which they run.

#include "absl/status/status.h"
#include "graph/graph.h"
#include "server/plan/program.h"

namespace kernelwire {

// Drops the instructions that lead neither to an output nor to an update.
void DropUnused(Program& program);

// Turns each reshape, transpose, slice and broadcast into a view, or else into copies.
absl::Status AssignLayouts(const Graph& graph, Program& program);

// Fuses the bias and the activation that follow a matmul into it.
void FuseEpilogues(Program& program);

// Fuses pointwise instructions into the one that their results end in. A result is not computed
// over and over for a much larger one, judging by the sizes at `maxima`.
void FuseChains(Sizes maxima, Program& program);

}  // namespace kernelwire
