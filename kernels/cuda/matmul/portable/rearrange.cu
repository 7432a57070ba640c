#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/matmul/portable/rearrange.h"

namespace kernelwire::cuda {

cudaError_t LaunchRearrangement(const Rearrangement& work, cudaStream_t stream) {
  return ForEach(work, stream);
}

}  // namespace kernelwire::cuda
