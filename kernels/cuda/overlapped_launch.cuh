#pragma once

// Programmatic dependent launch for portable kernels. A model runs a small kernel between most of
// its matmuls, and starting one takes about as long as running it. On Hopper a kernel that is
// launched through this header starts while the one before still runs, and so may the one after.
//
// That takes code that was compiled for sm_90 itself: see kernels/CMakeLists.txt. With any other
// code these are ordinary launches.

#include <cuda_runtime.h>

#include <array>
#include <cstddef>

#include "kernels/cuda/launch_site.h"

namespace kernelwire::cuda {

// Every thread calls it before it touches global memory. The next kernel may start early unless
// this one writes float32, which could be scales: nothing promises that cuBLASLt waits to read
// those.
__device__ __forceinline__ void FollowEarlierKernels([[maybe_unused]] bool writes_float32) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (!writes_float32) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Whether the device runs code for kKernel that has dependent launch and clusters.
template <auto kKernel>
bool HasHopperCode() {
  static const bool has = [] {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, kKernel) == cudaSuccess &&
           attributes.ptxVersion >= 90;
  }();
  return has;
}

struct GridShape {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;      // Dynamic.
  unsigned cluster_blocks = 1;  // Along y. More than one needs HasHopperCode.
};

// Launches a kernel that begins with FollowEarlierKernels.
template <auto kKernel, typename... Arguments>
cudaError_t LaunchOverlapped(const GridShape& shape, LaunchSite site,
                             const Arguments&... arguments) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (site.dependent && HasHopperCode<kKernel>()) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {1, shape.cluster_blocks, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = shape.threads,
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = site.stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  cudaLaunchKernelEx(&config, kKernel, arguments...);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
