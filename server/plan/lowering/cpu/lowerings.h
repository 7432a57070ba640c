#pragma once

#include "server/plan/lowering/lowering.h"

namespace kernelwire::cpu {

// Each family's entries, in order of preference.
Lowerings MatmulLowerings();
Lowerings GroupedMatmulLowerings();
Lowerings AttentionLowerings();
// Pointwise, quantize, dequantize and iota.
Lowerings ElementwiseLowerings();
// Norms, softmax, reductions, argmax and sampling.
Lowerings RowwiseLowerings();
Lowerings TopKLowerings();
Lowerings CumsumLowerings();
// Gather, RoPE and cache appends.
Lowerings IndexingLowerings();

}  // namespace kernelwire::cpu
