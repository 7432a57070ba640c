#pragma once

// These mark a function that host code and CUDA kernels share. Kernels call an outlined one instead
// of inlining it, which keeps rare and bulky paths out of unrolled loops.
#ifdef __CUDACC__
#define KW_HOST_DEVICE __host__ __device__ __forceinline__
#define KW_HOST_DEVICE_OUTLINED __host__ __device__ __noinline__ inline
#else
#define KW_HOST_DEVICE inline
#define KW_HOST_DEVICE_OUTLINED inline
#endif

namespace kernelwire {

// For value >= 0 and divisor > 0.
template <typename T, typename U>
KW_HOST_DEVICE constexpr auto CeilDiv(T value, U divisor) {
  return value / divisor + (value % divisor != 0);
}

template <typename T, typename U>
KW_HOST_DEVICE constexpr auto RoundUp(T value, U multiple) {
  return CeilDiv(value, multiple) * multiple;
}

}  // namespace kernelwire
