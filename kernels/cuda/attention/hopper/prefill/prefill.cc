#include "kernels/cuda/attention/hopper/prefill/prefill.h"

#include "kernels/cuda/attention/attention.h"

namespace kernelwire::cuda::hopper {
namespace {

cudaError_t LaunchForType(const PrefillCall& call) {
  switch (call.params.q.type) {
    case DataType::kFloat16:
      return LaunchHalfPrefill<DataType::kFloat16>(call);
    case DataType::kBFloat16:
      return LaunchHalfPrefill<DataType::kBFloat16>(call);
    default:
      return LaunchFp8Prefill(call);
  }
}

bool Gathers(const CacheScratch& scratch, const PrefillCall& call) {
  if (scratch.data == nullptr || !scratch.Serves(call.params)) return false;
  if (scratch.is_required) return true;
  const bool general = AltersScores(call.params) || call.params.dropout > 0;
  return PaysToWidenOnce(call.mean.rows(), call.mean.keys(), general);
}

}  // namespace

cudaError_t LaunchPrefill(const AttentionParams& params, const SequenceCheck& check,
                          const PrefillScratch& scratch, const Launch& launch) {
  if (check.batch > 0 && !UncheckedSequences::Reads(check)) {
    const cudaError_t error = LaunchSequenceCheck(check, launch.stream);
    Launch next = launch;
    next.dependent = true;
    return error != cudaSuccess ? error : LaunchPrefill(params, {}, scratch, next);
  }
  PrefillCall call{.params = params,
                   .check = check,
                   .unchecked = UncheckedSequences(check),
                   .mean = MeanSequence(params),
                   .split_scratch = scratch.split,
                   .launch = launch};
  MaskScratch mask_scratch = scratch.mask;
  if (call.mean.padded_scores() < kLeastSearchedScores) mask_scratch.ranges = nullptr;
  MaskPass mask_pass;
  cudaError_t error = RunMaskPass(mask_scratch, launch, call.params, mask_pass);
  if (error != cudaSuccess) return error;
  call.mask_ranges = mask_pass.ranges;
  call.launch.dependent |= mask_pass.launched;
  if (!Gathers(scratch.cache, call)) return LaunchForType(call);

  PrefillCall gathered = call;
  gathered.unchecked = {};
  error = RunCachePass(scratch.cache, call.unchecked, mask_pass.launched, gathered.params,
                       gathered.launch);
  if (error == cudaSuccess) error = LaunchForType(gathered);
  if (error != cudaSuccess || scratch.cache.is_required || scratch.cache.HoldsAll(params))
    return error;
  call.params.sequences = scratch.cache.sequences + params.batch;
  call.check = {};
  call.unchecked = {};
  call.launch.dependent = true;
  return LaunchForType(call);
}

}  // namespace kernelwire::cuda::hopper
