#include "kernels/common/rowwise/cumsum.h"
#include "kernels/cuda/for_each.cuh"

namespace kernelwire::cuda {

template cudaError_t ForEach(const SumSegments<double>& work, cudaStream_t stream);
template cudaError_t ForEach(const SumSegments<int64_t>& work, cudaStream_t stream);
template cudaError_t ForEach(const ScanSegments<double>& work, cudaStream_t stream);
template cudaError_t ForEach(const ScanSegments<int64_t>& work, cudaStream_t stream);

}  // namespace kernelwire::cuda
