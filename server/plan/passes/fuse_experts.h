#pragma once

#include "server/plan/ir/program.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {

// Makes an ExpertBlock of each two grouped matmuls with the same ids and a gate between them, and
// of as much of the work around them as `supports` accepts.
//
// It runs for each variant, before FuseIntoMatmuls.
void FuseExperts(SupportsFusion supports, Program& program);

}  // namespace kernelwire
