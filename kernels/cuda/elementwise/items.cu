#include "kernels/common/elementwise/iota.h"
#include "kernels/common/elementwise/quantization.h"
#include "kernels/cuda/for_each.cuh"

namespace kernelwire::cuda {

template cudaError_t ForEach(const Iota& work, cudaStream_t stream);
template cudaError_t ForEach(const Quantization<float>& work, cudaStream_t stream);
template cudaError_t ForEach(const Quantization<double>& work, cudaStream_t stream);

}  // namespace kernelwire::cuda
