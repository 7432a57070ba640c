#include "kernels/cuda/attention/hopper/prefill/kernel.cuh"

namespace kernelwire::cuda::hopper {

template cudaError_t LaunchPrefill<DataType::kFloat16>(const AttentionParams&, const Launch&);

}  // namespace kernelwire::cuda::hopper
