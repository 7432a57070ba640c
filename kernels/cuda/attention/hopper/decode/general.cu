// The decode kernel's general variant, which compiles beside the plain one.

#include "kernels/cuda/attention/hopper/decode/kernel.cuh"

namespace kernelwire::cuda::hopper {

template cudaError_t LaunchDecodeVariant<true>(const AttentionParams&, const SequenceCheck&, float*,
                                               const Launch&);

}  // namespace kernelwire::cuda::hopper
