#include "kernels/cuda/attention/hopper/prefill/tilings.cuh"

namespace kernelwire::cuda::hopper {

template cudaError_t LaunchHalfPrefill<DataType::kBFloat16>(const PrefillCall&);

}  // namespace kernelwire::cuda::hopper
