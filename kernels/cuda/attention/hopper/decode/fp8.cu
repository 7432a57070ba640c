// The decode kernels for an FP8 cache, which compile beside the others.

#include "kernels/cuda/attention/hopper/decode/kernel.cuh"

namespace kernelwire::cuda::hopper {

DecodeKernel DecodeKernelForFp8(DataType cache_type, int head_dim, Multiplier multiplier) {
  return cache_type == DataType::kFp8E4M3
             ? DecodeKernel::For<DataType::kFp8E4M3>(head_dim, multiplier)
             : DecodeKernel::For<DataType::kFp8E5M2>(head_dim, multiplier);
}

}  // namespace kernelwire::cuda::hopper
