#pragma once

// Marks a function that host code and CUDA kernels share.
#ifdef __CUDACC__
#define KW_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define KW_HOST_DEVICE inline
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
