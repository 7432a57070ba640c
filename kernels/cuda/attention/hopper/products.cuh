#pragma once

#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

// Starts scores = queries x keys^T. The queries are a shared or a register tile.
template <DataType kType, int kKeys, typename Queries>
CUTE_DEVICE void StartScores(Accumulator<kKeys>& scores, const Queries& queries,
                             const SharedTile<kKeys, Queries::kRowBytes>& keys) {
  StartProduct<kType, Major::K>(scores, /*accumulate=*/false, queries, keys);
}

// Starts output += probabilities x values. The tensor cores cannot transpose FP8, so such values
// come transposed already.
template <DataType kType, int kHeadDim, int kKeys, typename Values>
CUTE_DEVICE void StartOutput(Accumulator<kHeadDim>& output,
                             const RegisterTile<kType, kKeys>& probabilities,
                             const Values& values) {
  output.Pin();
  StartProduct<kType, IsHalf(kType) ? Major::MN : Major::K>(output, /*accumulate=*/true,
                                                            probabilities, values);
}

}  // namespace kernelwire::cuda::hopper
