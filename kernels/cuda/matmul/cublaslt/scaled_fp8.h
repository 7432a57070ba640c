#pragma once

// Turns an FP8 product whose scales vary into calls of cuBLASLt, and the copies around them. Pure,
// and tested without a GPU.

#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "kernels/common/tensor_ref.h"
#include "kernels/cuda/matmul/cublaslt/blas_lt.h"
#include "kernels/cuda/matmul/cublaslt/problem.h"
#include "kernels/cuda/matmul/portable/rearrange.h"

namespace kernelwire::cuda {

// What a block scale covers along k, and along n if it is square.
inline constexpr int64_t kFp8ScaleBlock = 128;
// A line of a table of squares is padded to a multiple of this many scales.
inline constexpr int64_t kSquaresMultiple = 4;
// With block scales, cuBLASLt takes only rows in multiples of this. Its manual says 4, but NVIDIA's
// Transformer Engine has found 8.
inline constexpr int64_t kBlockRowsMultiple = 8;
// Up to this many rows, copying all of a and c costs less than reading b a second time.
inline constexpr int64_t kMaxPaddedRows = 512;

struct ScaledFp8Product {
  // One matrix, without scales. a and c are row-major, b is column-major, and all their lines start
  // and end on a multiple of 16 bytes.
  BlasProblem problem;
  BlasScalings scalings;  // a's is kLines or kRuns.
  // Matrices of any type and strides that stretch over a and b, in blocks that `scalings` can
  // express. One may be absent.
  TensorRef a_scale;
  TensorRef b_scale;

  // Scratch: the scales in cuBLASLt's layouts, for rows rounded up to kBlockRowsMultiple.
  float* a_table = nullptr;
  float* b_table = nullptr;
  // With block scales, contiguous scratch for so many rows of a and c, or for kMaxPaddedRows.
  std::byte* padded_a = nullptr;
  std::byte* padded_c = nullptr;
};

// A range of the product's rows.
struct ScaledFp8Call {
  Rearrangement before;
  BlasProblem problem;
  Rearrangement after;
};

// They run in order. There are two where many rows leave a remainder that needs padding.
absl::InlinedVector<ScaledFp8Call, 2> CallsFor(const ScaledFp8Product& product);

}  // namespace kernelwire::cuda
