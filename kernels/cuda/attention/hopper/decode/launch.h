#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/attention/hopper/attention.h"

namespace kernelwire::cuda::hopper {

// Attention for sequences with far fewer queries than keys.
//
// Takes q and o of one 16-bit type, and k and v of that type or of one OCP FP8 type, without
// dropout. It runs `check` itself, and does not read params.sequences. `scratch` holds
// DecodeScratchBytes bytes. `options_are_constant` promises that no earlier kernel of the call
// writes the lengths, offsets, page table, sinks or v_scale.
//
// If params.least_queries is set, it leaves the sequences with so many queries to the prefill
// kernel, and writes check.sequences for it.
cudaError_t LaunchDecode(const AttentionParams& params, const SequenceCheck& check,
                         bool options_are_constant, void* scratch, const Launch& launch);

// For at most `rows` query rows of a KV head in one sequence.
int64_t DecodeScratchBytes(int64_t rows, int head_dim, int multiprocessors);

}  // namespace kernelwire::cuda::hopper
