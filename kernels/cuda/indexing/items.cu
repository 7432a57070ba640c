#include "kernels/common/indexing/cache_append.h"
#include "kernels/common/indexing/gather.h"
#include "kernels/common/indexing/rope.h"
#include "kernels/cuda/for_each.cuh"

namespace kernelwire::cuda {

template cudaError_t ForEach(const Gather& work, LaunchSite site);
template cudaError_t ForEach(const Rope<float>& work, LaunchSite site);
template cudaError_t ForEach(const Rope<double>& work, LaunchSite site);
template cudaError_t ForEach(const CacheAppend<float>& work, LaunchSite site);
template cudaError_t ForEach(const CacheAppend<double>& work, LaunchSite site);

}  // namespace kernelwire::cuda
