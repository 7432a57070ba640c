#include "kernels/common/rowwise/cumsum.h"
#include "kernels/cuda/for_each.cuh"

namespace kernelwire::cuda {

template cudaError_t ForEach(const SumSegments<double>& work, LaunchSite site);
template cudaError_t ForEach(const SumSegments<int64_t>& work, LaunchSite site);
template cudaError_t ForEach(const ScanSegments<double>& work, LaunchSite site);
template cudaError_t ForEach(const ScanSegments<int64_t>& work, LaunchSite site);

}  // namespace kernelwire::cuda
