#pragma once

// The passes over a program, in the order in which they run. The last two run once for each
// variant, and only they may depend on sizes or on the device. Those of rewrites/rewrites.h run
// just before and after AssignLayouts.

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "graph/ir/graph.h"
#include "server/plan/ir/program.h"

namespace kernelwire {

// Drops the instructions that lead neither to an output nor to an update.
void DropUnused(Program& program);
// The same for a variant, in which an instruction whose results are all empty needs no inputs.
void DropUnused(absl::FunctionRef<bool(ValueId)> is_empty, Program& program);

// Turns each reshape, transpose, slice and broadcast into a view, or else into copies.
absl::Status AssignLayouts(const Graph& graph, Program& program);

// Fuses the bias and the activation that follow a matmul into it.
void FuseEpilogues(Program& program);

// Fuses chains of pointwise instructions into their last one. A result that is broadcast to a much
// larger one, at the sizes `maxima`, is stored rather than recomputed.
void FuseChains(Sizes maxima, Program& program);

// Whether a kernel would run this matmul with its prologue and epilogue, and if not, why.
using SupportsFusion = absl::FunctionRef<absl::Status(const Operation&)>;

// Prologue and epilogue fusion. Fuses the norm before each matmul, and the gate, residual, RoPE and
// cache appends after it, as far as `supports` accepts them.
void FuseIntoMatmuls(SupportsFusion supports, Program& program);

// Has the producers of a concatenation's inputs write into its output, which saves the copies. It
// runs last, since the passes before it take the users of one buffer to depend on each other.
void ConcatenateInPlace(Program& program);

}  // namespace kernelwire
