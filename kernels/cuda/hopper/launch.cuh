#pragma once

#include <cuda_runtime.h>

#include <array>

#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

inline constexpr int kMaxSharedBytes = 227 * 1024;
// The shared memory carve-out. An SM can change its split between L1 and shared memory only while
// it is idle, so kernels that are to overlap must agree. This is 100 KiB; a block that needs more
// gets more.
inline constexpr int kSharedMemoryPercent = 43;
// The carve-out for a kernel that needs all of it to fit a second block.
inline constexpr int kAllSharedMemoryPercent = 100;

// Blocks per SM at the largest carve-out. Each takes a KiB more than it asks for.
constexpr int BlocksThatFit(int shared_bytes) {
  return (kMaxSharedBytes + 1024) / (shared_bytes + 1024);
}

// Programmatic dependent launch: waits until the previous kernel has ended and its writes are
// visible. After an ordinary launch it returns at once. Until then a thread may touch no memory
// that an earlier kernel writes, and write none that one reads. A kernel that can be dependent must
// call it in some thread, or the next kernel could overtake the previous one.
__device__ __forceinline__ void AwaitEarlierKernels() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// A dependent kernel may start once every block has called this or ended.
__device__ __forceinline__ void AdmitNextKernel() {
  asm volatile("griddepcontrol.launch_dependents;");
}

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;         // Dynamic.
  unsigned cluster_blocks = 1;  // Along x. It divides blocks.x.
  int shared_percent = kSharedMemoryPercent;
};

// For a kernel whose blocks have Config::kThreads threads and a Config::Shared.
template <typename Config>
Grid GridOf(dim3 blocks, unsigned cluster_blocks = 1) {
  static_assert(sizeof(typename Config::Shared) <= kMaxSharedBytes);
  return {blocks, Config::kThreads, sizeof(typename Config::Shared), cluster_blocks};
}

template <auto kKernel, typename... Arguments>
cudaError_t LaunchKernel(const Grid& grid, const Launch& launch, const Arguments&... arguments) {
  static const cudaError_t configured = [&] {
    cudaFuncAttributes kernel;
    const cudaError_t error = cudaFuncGetAttributes(&kernel, kKernel);
    if (error != cudaSuccess) return error;
    return cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                kMaxSharedBytes - static_cast<int>(kernel.sharedSizeBytes));
  }();
  if (configured != cudaSuccess) return configured;

  std::array<cudaLaunchAttribute, 3> attributes{};
  unsigned count = 0;
  attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
  attributes[count++].val.sharedMemCarveout = grid.shared_percent;
  if (launch.dependent) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.cluster_blocks, 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = launch.stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  cudaLaunchKernelEx(&config, kKernel, arguments...);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda::hopper
