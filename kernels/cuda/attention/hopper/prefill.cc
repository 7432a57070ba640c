#include "kernels/cuda/attention/hopper/prefill.h"

namespace kernelwire::cuda::hopper {

cudaError_t LaunchPrefill(const AttentionParams& params, const Launch& launch) {
  AttentionParams readable = params;
  if (params.kv_rows == 0 || (params.page_table != nullptr && params.pages == 0)) {
    // TMA cannot describe an empty tensor. No key is visible, so any memory can stand in.
    readable.k = {.data = params.q.data, .type = params.q.type};
    readable.v = {.data = params.o.data, .type = params.o.type};
  }
  return params.q.type == DataType::kFloat16
             ? LaunchPrefillOf<DataType::kFloat16>(readable, launch)
             : LaunchPrefillOf<DataType::kBFloat16>(readable, launch);
}

}  // namespace kernelwire::cuda::hopper
