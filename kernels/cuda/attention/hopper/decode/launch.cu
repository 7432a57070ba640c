#include <algorithm>

#include "kernels/cuda/attention/hopper/decode/kernel.cuh"
#include "kernels/cuda/attention/hopper/decode/launch.h"

namespace kernelwire::cuda::hopper {

int64_t DecodeScratchFloats(int64_t rows, int head_dim, int multiprocessors) {
  const int padded = head_dim <= 128 ? 128 : kMaxHeadDim;
  return std::min<int64_t>(rows, kDecodeTileRows) * PartialRowFloats(padded) * 2 * multiprocessors;
}

cudaError_t LaunchDecode(const AttentionParams& params, const SequenceCheck& check, float* scratch,
                         const Launch& launch) {
  return AltersScores(params) || GathersRows(params)
             ? LaunchDecodeVariant<true>(params, check, scratch, launch)
             : LaunchDecodeVariant<false>(params, check, scratch, launch);
}

}  // namespace kernelwire::cuda::hopper
