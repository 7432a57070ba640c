#pragma once

// Hopper's prefill kernel. Like all in attention.h, it takes aligned rows and at least one query.

#include <cuda_runtime_api.h>

#include "kernels/common/attention/params.h"
#include "kernels/cuda/attention/hopper/prefill/mask_pass.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

// With softcap, ALiBi, a mask or dropout, an FP8 cache of a larger head_dim does not fit.
inline constexpr int kMaxGeneralFp8CacheHeadDim = 128;

// Takes pages of a multiple of kPageSizeMultiple, and either
// - q and o of one 16-bit type, k and v of that type or of one OCP FP8 type, and every variant; or
// - q and k in E4M3, v in float16 and a 16-bit o, without softcap, ALiBi, a mask or dropout.
cudaError_t LaunchPrefill(const AttentionParams& params, const MaskScratch& scratch,
                          const Launch& launch);

// A call whose mask is as RunMaskPass leaves it.
struct PrefillCall {
  AttentionParams params;
  MaskRanges mask_ranges;
  Launch launch;
};

// LaunchPrefill's parts, by the type of q. Each has a source file, so they compile in parallel.
template <DataType kType>
cudaError_t LaunchHalfPrefill(const PrefillCall& call);
cudaError_t LaunchFp8Prefill(const PrefillCall& call);

}  // namespace kernelwire::cuda::hopper
