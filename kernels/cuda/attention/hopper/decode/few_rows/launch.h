#pragma once

#include "kernels/cuda/attention/hopper/decode/arguments.cuh"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper::few_rows {

// Whether the kernel takes a call whose sequences have about so many query rows for a KV head.
bool Takes(const AttentionParams& params, const SequenceCheck& check, int rows);

// `common` lacks the arguments that depend on the tiles and the grid.
cudaError_t LaunchDecode(const DecodeArguments& common, int rows, void* mailboxes,
                         const Launch& launch);

}  // namespace kernelwire::cuda::hopper::few_rows
