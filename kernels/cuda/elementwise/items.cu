#include "kernels/cuda/for_each.cuh"
#include "kernels/iota.h"
#include "kernels/quantization.h"

namespace kernelwire::cuda {

template cudaError_t ForEach(const Iota& work, cudaStream_t stream);
template cudaError_t ForEach(const Quantization<float>& work, cudaStream_t stream);
template cudaError_t ForEach(const Quantization<double>& work, cudaStream_t stream);

}  // namespace kernelwire::cuda
