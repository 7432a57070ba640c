#pragma once

#include "server/plan/ir/program.h"

namespace kernelwire {

// Fuses the stable formulas for a log-softmax and a log-sum-exp along one axis:
//
//   largest = reduce_max(x), shifted = x - largest, log_total = log(reduce_sum(exp(shifted)))
//   y = shifted - log_total, or y = largest + log_total
//
// The fused operation's node is a softmax from x to y, and its chain is the node that gave y. A
// cast that widens x joins them if nothing else reads it. FuseChains begins with it.
void FuseLogSoftmax(Program& program);

}  // namespace kernelwire
