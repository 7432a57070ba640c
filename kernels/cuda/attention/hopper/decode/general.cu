// The decode kernels that take any head_dim. A row's queries and output fill most of the registers,
// so these park a few others in local memory.

#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/hopper/decode/kernel.cuh"

namespace kernelwire::cuda::hopper {
namespace {

// A warpgroup would have too few registers.
template <DataType kType>
DecodeKernel Widest() {
  return DecodeKernel::Of<DecodeConfig<kType, kMaxHeadDim, Multiplier::kWarp>>();
}

}  // namespace

DecodeKernel DecodeKernelForAnyHeadDim(DataType cache_type) {
  if (cache_type == DataType::kFloat16) return Widest<DataType::kFloat16>();
  if (cache_type == DataType::kBFloat16) return Widest<DataType::kBFloat16>();
  return cache_type == DataType::kFp8E4M3 ? Widest<DataType::kFp8E4M3>()
                                          : Widest<DataType::kFp8E5M2>();
}

}  // namespace kernelwire::cuda::hopper
