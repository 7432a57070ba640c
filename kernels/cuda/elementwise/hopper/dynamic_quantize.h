#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "base/data_type.h"
#include "base/epilogue.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

// A block holds a row in its registers.
inline constexpr int64_t kMaxQuantizedRowLength = 32768;
// A thread takes this many adjacent elements, and a warp at most one block's worth of such vectors.
inline constexpr int64_t kLeastQuantizedBlock = 8;
inline constexpr int64_t kMaxQuantizedBlock = 256;

// Quantizes rows to E4M3 with scales that it finds itself:
//
//   v     = x, or rms_norm(x) * norm_scale, or activation(x) * up, rounded to x's type
//   scale = max(max(|v|) / limit, least_scale), over each block of a row
//   y     = saturate(v / scale)
//
// Rows of x, up and norm_scale start and end on a multiple of 16 bytes. Strides are in elements.
struct DynamicQuantization {
  DataType type = DataType::kUnset;  // Float16 or bfloat16.
  int64_t rows = 0;                  // From 1 to INT32_MAX.
  int length = 0;
  int block_size = 0;  // The length, or a power of two within the bounds above that divides it.
  float limit = 0;
  float least_scale = 0;  // A normal number.

  const void* x = nullptr;
  int64_t x_stride = 0;
  bool normalizes = false;
  float epsilon = 0;
  const void* norm_scale = nullptr;  // Optional.
  Epilogue activation;
  const void* up = nullptr;  // Optional. Without it there is no activation.
  int64_t up_stride = 0;

  // Both are contiguous.
  void* y = nullptr;
  float* scales = nullptr;
};

cudaError_t LaunchDynamicQuantization(const DynamicQuantization& args, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
