#include "kernels/cuda/attention/hopper/prefill/prefill.h"

namespace kernelwire::cuda::hopper {

cudaError_t LaunchPrefill(const AttentionParams& params, const MaskScratch& scratch,
                          const Launch& launch) {
  PrefillCall call{.params = params, .launch = launch};
  const cudaError_t error = RunMaskPass(scratch, call.params, call.mask_ranges, call.launch);
  if (error != cudaSuccess) return error;
  switch (params.q.type) {
    case DataType::kFloat16:
      return LaunchHalfPrefill<DataType::kFloat16>(call);
    case DataType::kBFloat16:
      return LaunchHalfPrefill<DataType::kBFloat16>(call);
    default:
      return LaunchFp8Prefill(call);
  }
}

}  // namespace kernelwire::cuda::hopper
