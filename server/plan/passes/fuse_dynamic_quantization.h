#pragma once

#include "server/plan/ir/program.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {

// Fuses a quantize with the nodes that find its scales, as far as `supports` accepts it:
//
//   y = quantize(x, max(reduce_max(abs(x)) / limit, least_scale))
//
// for each row of x, or each block of a row. The RMS norm or the gate that yields x joins them if
// nothing else reads x. The fused operation writes y and the scales. Its node is the quantize, its
// chain is the division and the maximum, and it has the norm or the gate's `up` as its fusion.
//
// It runs for each variant, before FuseIntoMatmuls.
void FuseDynamicQuantization(SupportsFusion supports, Program& program);

}  // namespace kernelwire
