#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/common/data_fault.h"

struct CUstream_st;

namespace kernelwire {

namespace cpu {
class Workers;
}
namespace cuda {
class BlasLt;
}

inline constexpr int kStreamCounters = 16384;

// What a step needs to launch its kernels. A slot of the stream pool lends it to one call.
struct LaunchContext {
  DataFault* fault = nullptr;  // In the device's memory, and zero when the call begins.

  // On CUDA, where a step launches its kernels and returns.
  CUstream_st* cuda_stream = nullptr;
  const cuda::BlasLt* blas = nullptr;
  std::span<std::byte> blas_workspace;
  // kStreamCounters words for blocks to coordinate through. Kernels find them 0 and leave them 0.
  uint32_t* counters = nullptr;

  // On the CPU, where a step runs to its end on the slot's own thread.
  cpu::Workers* workers = nullptr;
};

}  // namespace kernelwire
