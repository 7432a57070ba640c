#include "kernels/common/elementwise/iota.h"
#include "kernels/common/elementwise/quantization.h"
#include "kernels/cuda/for_each.cuh"

namespace kernelwire::cuda {

template cudaError_t ForEach(const Iota& work, LaunchSite site);
template cudaError_t ForEach(const Quantization<float>& work, LaunchSite site);
template cudaError_t ForEach(const Quantization<double>& work, LaunchSite site);

}  // namespace kernelwire::cuda
