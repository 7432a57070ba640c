#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/matmul/portable/repack.h"

namespace kernelwire::cuda {

cudaError_t LaunchBoxCopy(const BoxCopy& copy, cudaStream_t stream) {
  return ForEach(copy, stream);
}

}  // namespace kernelwire::cuda
