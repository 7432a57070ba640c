#pragma once

// A linear layer and the work around it, in one launch on sm_90a:
//
//   accumulators   = norm(a) x weights + bias
//   c      = activation(accumulators) * (the same with `up`, without the activation) + residual
//
// and then RoPE and cache appends on ranges of c's columns. Nothing is rounded between the
// accumulators and a store. A part whose pointer is null is absent; c and a rotation's y never are.
// Strides count elements.

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "base/data_type.h"
#include "base/epilogue.h"
#include "kernels/common/data_fault.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

// Float16, bfloat16 or float32 numbers, in contiguous rows.
struct Rows {
  void* data = nullptr;
  DataType type = DataType::kUnset;
  int64_t stride = 0;
};

// One number for each column and each block of K. Either stride may be 0.
struct BlockTable {
  const void* data = nullptr;
  DataType type = DataType::kUnset;
  int64_t column_stride = 0;
  int64_t block_stride = 0;
  int column_shift =
      0;  // With 8-bit weights, 2 to this power adjacent columns share their numbers.
};

// Stands for (values - zero_point) * scale. Each column is contiguous along K, and starts
// and ends on a multiple of 16 bytes.
struct Weights {
  const void* values = nullptr;
  int64_t column_stride = 0;
  BlockTable scale;       // Float16, bfloat16, float32, E4M3 or E8M0. Only with quantized values.
  BlockTable zero_point;  // INT4. Only with INT4 values.
  Rows bias;              // One row.
};

// LayerNorm of a's rows, or without centering RMSNorm.
struct RowNorm {
  bool present = false;
  bool centered = false;
  float epsilon = 0;
  const void* scale = nullptr;  // Of a's type, contiguous, and aligned to 16 bytes.
  const void* bias = nullptr;   // Likewise.
};

// Row r of the layer is token r % tokens of sequence r / tokens. This has an int32 for each.
struct TokenTable {
  const int32_t* data = nullptr;
  int64_t sequence_stride = 0;
  int64_t token_stride = 0;
};

// Whole heads: first_column and columns are multiples of Linear::head_dim.
struct HeadRange {
  int32_t first_column = 0;
  int32_t columns = 0;
};

// RoPE, as kernels/common/indexing/rope.h defines it with positions.
struct Rotation {
  HeadRange heads;
  Rows y;    // Its column 0 is heads.first_column.
  Rows cos;  // [table_rows, pairs].
  Rows sin;
  TokenTable positions;
  int32_t table_rows = 0;
  int32_t pairs = 0;
  bool interleaved = false;
  FaultSink faults;
};

// A cache append, as kernels/common/indexing/cache_append.h defines it without lengths, scale or
// ragged values.
struct CacheWrite {
  HeadRange heads;
  bool rotated = false;      // Whether it takes the rotation's results instead of c.
  Rows cache;                // A row is all the heads of one slot.
  int64_t outer_stride = 0;  // From one page, or one sequence, to the next.
  TokenTable starts;         // Its token stride is not used.
  TokenTable page_table;     // Its token stride goes from one page to the next.
  int32_t capacity = 0;      // The rows that one sequence can have in the cache.
  int32_t pages = 0;
  int32_t page_size = 0;
  FaultSink faults;
};

struct Linear {
  int64_t rows = 0;
  int32_t columns = 0;  // Of c, of `weights` and of `up`, each.
  int32_t k = 0;

  Rows a;  // Float16 or bfloat16. Each row starts on a multiple of 16 bytes.
  RowNorm norm;

  DataType weight_type = DataType::kUnset;  // a's, or quantized: E4M3, INT8, INT4 or FP4 E2M1.
  int32_t block_k = 0;                      // Of the scales and zero points; K if they do not vary.
  // No earlier kernel of the call writes any part of `weights`, `up` or the norm's parameters, so
  // they can be fetched while those kernels still run.
  bool weights_are_constant = false;
  Weights weights;
  Weights up;

  Epilogue epilogue;  // has_bias is not read.
  Rows residual;
  Rows c;

  // Only without `up`. `columns` is then a multiple of head_dim, which is even.
  int32_t head_dim = 0;
  int32_t tokens = 1;  // Of each sequence.
  Rotation rotation;
  std::array<CacheWrite, 2> appends;
};

// `skinny_matmul` is the GEMV kernel for one row, and the narrow kernel for up to so many.
inline constexpr int kMaxSkinnyRows = 16;
inline constexpr int kLeastSkinnyColumns = 32;
// It has a norm only for a single row, of at most this size. LaunchRowNorm is for the others.
inline constexpr int kMaxNormedBytes = 32768;
// A block of scales, unless it is all of K, is a power of two of at least this many bytes of
// weights.
inline constexpr int kLeastBlockBytes = 16;

// What a block's scale multiplies inside a main loop. Scaling its sum rounds nothing.
enum class Scaling : uint8_t { kNone, kAccumulators, kWeights };

// Whether a's type holds every scale exactly, so that a weight is rounded just once.
constexpr bool ScalesFit(DataType a_type, DataType scale_type) {
  return scale_type == a_type || scale_type == DataType::kFp8E4M3 ||
         (scale_type == DataType::kFp8E8M0 && a_type == DataType::kBFloat16);
}

inline constexpr int64_t kMaxNormRows = int64_t{1} << 30;

// Writes norm(a) to `y`, which is typed and aligned like a. It reads only rows, K, a and norm.
cudaError_t LaunchRowNorm(const Linear& linear, const Rows& y, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
