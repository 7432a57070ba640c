#include "kernels/cuda/attention/hopper/prefill/kernel.cuh"

namespace kernelwire::cuda::hopper {

template cudaError_t LaunchPrefill<DataType::kBFloat16>(const AttentionParams&, const Launch&);

}  // namespace kernelwire::cuda::hopper
