#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "base/data_type.h"
#include "base/epilogue.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

// A block holds a row in its registers.
inline constexpr int64_t kMaxFusedRowLength = 32768;
// A thread takes this many adjacent elements, and a warp at most one block's worth of such vectors.
inline constexpr int64_t kLeastQuantizedBlock = 8;
inline constexpr int64_t kMaxQuantizedBlock = 256;

// What comes between two linear layers, in one pass over each row. Every stage is optional, and
// rounds its result to x's type:
//
//   sum   = first_norm(x) + residual
//   v     = norm(sum), or activation(x) * up
//   scale = max(max(|v|) / limit, least_scale), over each block of a row
//   y     = v, or saturate(v / scale) in E4M3
struct FusedRows {
  // Each starts and ends on a multiple of 16 bytes. Null if absent.
  struct Rows {
    void* data = nullptr;
    int64_t stride = 0;  // In elements.
  };
  struct Norm {
    bool present = false;
    bool centered = false;  // LayerNorm rather than RMSNorm.
    float epsilon = 0;
    Rows scale;  // One row each.
    Rows bias;
  };

  DataType type = DataType::kUnset;  // Float16 or bfloat16.
  int64_t rows = 0;                  // From 1 to INT32_MAX.
  int length = 0;
  Rows x;

  Norm first_norm;  // This and the sum only with a residual.
  Rows residual;
  Rows sum;

  Norm norm;
  Epilogue activation;  // Only with `up`.
  Rows up;
  Rows y;  // In E4M3 it is contiguous.

  float* scales = nullptr;  // Contiguous. Without them nothing is quantized.
  int block_size = 0;  // The length, or a power of two within the bounds above that divides it.
  float limit = 0;
  float least_scale = 0;  // A normal number. Below 2^-64 a quotient may be a last place off.
};

cudaError_t LaunchFusedRows(const FusedRows& args, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
