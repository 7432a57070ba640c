#pragma once

// Hopper's prefill kernel. Like all in attention.h, it takes aligned rows and at least one query.

#include <cuda_runtime_api.h>

#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/attention/hopper/prefill/cache_pass.h"
#include "kernels/cuda/attention/hopper/prefill/mask_pass.h"
#include "kernels/cuda/attention/hopper/prefill/mean_sequence.h"
#include "kernels/cuda/attention/hopper/prefill/split_kv.h"
#include "kernels/cuda/attention/hopper/prefill/unchecked_sequences.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

struct PrefillScratch {
  CacheScratch cache;
  MaskScratch mask;
  SplitScratch split;
};

// Takes pages of a multiple of kPageSizeMultiple, or any if it gathers the cache, and either
// - q and o of one 16-bit type, k and v of that type or of one OCP FP8 type, and every variant; or
// - q and k in E4M3, v in float16 and a 16-bit o, without softcap, ALiBi, a mask or dropout.
//
// It runs `check` itself, unless that has no batch. It then writes params.sequences, which
// must be check.sequences.
cudaError_t LaunchPrefill(const AttentionParams& params, const SequenceCheck& check,
                          const PrefillScratch& scratch, const Launch& launch);

// A call whose cache and mask are as RunCachePass and RunMaskPass leave them.
struct PrefillCall {
  AttentionParams params;
  SequenceCheck check;
  UncheckedSequences unchecked;
  MeanSequence mean;
  MaskRanges mask_ranges;
  SplitScratch split_scratch;
  Launch launch;
};

// LaunchPrefill's parts, by the type of q. Each has a source file, so they compile in parallel.
template <DataType kType>
cudaError_t LaunchHalfPrefill(const PrefillCall& call);
cudaError_t LaunchFp8Prefill(const PrefillCall& call);

}  // namespace kernelwire::cuda::hopper
