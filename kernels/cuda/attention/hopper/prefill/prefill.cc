#include "kernels/cuda/attention/hopper/prefill/prefill.h"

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
  PrefillCall call{.params = params,
                   .check = check,
                   .mean = MeanSequence(params),
                   .split_scratch = scratch.split,
                   .launch = launch};
  cudaError_t error = RunMaskPass(scratch.mask, call.params, call.mask_ranges, call.launch);
  if (error != cudaSuccess) return error;
  if (!Gathers(scratch.cache, call)) return LaunchForType(call);

  PrefillCall gathered = call;
  error = RunCachePass(scratch.cache, gathered.params, gathered.launch);
  if (error == cudaSuccess) error = LaunchForType(gathered);
  if (error != cudaSuccess || scratch.cache.is_required || scratch.cache.HoldsAll(params))
    return error;
  call.params.sequences = scratch.cache.sequences + params.batch;
  call.launch.dependent = true;
  return LaunchForType(call);
}

}  // namespace kernelwire::cuda::hopper
