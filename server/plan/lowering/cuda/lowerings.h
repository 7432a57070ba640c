#pragma once

#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

// Each family's entries, in order of preference.
// The Hopper families go before the general ones.
// Matmuls with their prologue and epilogue, and norms of few rows.
Lowerings HopperLinearLowerings();
Lowerings SampleLowerings();
// What the passes fuse between matmuls.
Lowerings HopperFusedRowLowerings();
Lowerings HopperRopeLowerings();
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

}  // namespace kernelwire::cuda
