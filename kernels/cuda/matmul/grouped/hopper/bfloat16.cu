#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // wgmma with any N.

#include "kernels/cuda/matmul/grouped/hopper/product.cuh"

namespace kernelwire::cuda::hopper {

template cudaError_t LaunchGroupedProduct<DataType::kBFloat16>(const GroupedProduct&,
                                                               const SortedPairs&, const Launch&);

}  // namespace kernelwire::cuda::hopper
