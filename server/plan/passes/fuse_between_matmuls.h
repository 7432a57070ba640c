#pragma once

// Fusions of the small ops around a transformer's matmuls, as far as `supports` accepts them. They
// run for each variant, on what FuseIntoMatmuls has left.

#include "server/plan/ir/program.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {

// Fuses a RoPE with the RMS norm of each head before it, and with the cache appends next to it. The
// operation's node is the RoPE or else an append, and its fusion has all the parts.
void FuseRopeAndAppends(SupportsFusion supports, Program& program);

// Fuses a residual add with the RMS norm of an addend, and with the norm or the dynamic quantize of
// the sum. The operation's chain and then its node are the fused nodes in order, and its fusion has
// the other addend as the residual. The add keeps its output only if something else reads the sum.
void FuseResidualsAndNorms(SupportsFusion supports, Program& program);

}  // namespace kernelwire
