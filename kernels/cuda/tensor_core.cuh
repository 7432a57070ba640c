#pragma once

// The register layouts of mma.sync.m16n8k16, and the instructions that work on them.

#include <cstdint>

#include "base/data_type.h"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {

// 16 x 16 elements of 16 bits, spread over a warp: four 8 x 8 matrices, a word of each per lane.
struct MmaFragment {
  uint32_t words[4];
};

// A float matrix of (16 kRowTiles) x (16 kColumnTiles), spread over a warp. A lane holds kRows x
// kColumns of it, and the four lanes of a quad hold the same rows.
template <int kRowTiles, int kColumnTiles>
struct Accumulator {
  static constexpr int kRows = 2 * kRowTiles;
  static constexpr int kColumns = 4 * kColumnTiles;

  // Where this lane's element (r, c) is in the matrix.
  __device__ __forceinline__ static int Row(int r) { return 8 * r + Lane() / 4; }
  __device__ __forceinline__ static int Column(int c) {
    return 8 * (c / 2) + 2 * (Lane() % 4) + c % 2;
  }

  // Calls visit(element, r, c), with indices that are constant once it is inlined.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(Visit visit) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) visit(at[r][c], r, c);
    }
  }

  float at[kRows][kColumns] = {};
};

// Adds left x right, for eight columns of right, to a lane's two accumulators in each of two rows.
template <DataType kType>
__device__ __forceinline__ void MultiplyAdd(const MmaFragment& left, uint32_t right_low,
                                            uint32_t right_high, float* upper, float* lower) {
  const uint32_t* a = left.words;
  if constexpr (kType == DataType::kFloat16) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(right_low), "r"(right_high));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(right_low), "r"(right_high));
  }
}

// Adds left x right to one tile of `sum`.
template <DataType kType, typename Matrix>
__device__ __forceinline__ void MultiplyAdd(const MmaFragment& left, const MmaFragment& right,
                                            Matrix& sum, int row_tile, int column_tile) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int column = 4 * column_tile + 2 * half;
    MultiplyAdd<kType>(left, right.words[2 * half], right.words[2 * half + 1],
                       &sum.at[2 * row_tile][column], &sum.at[2 * row_tile + 1][column]);
  }
}

// Over the four lanes that share a row.
__device__ __forceinline__ float QuadMax(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0U, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0U, value, 2));
}

__device__ __forceinline__ float QuadSum(float value) {
  value += __shfl_xor_sync(~0U, value, 1);
  return value + __shfl_xor_sync(~0U, value, 2);
}

}  // namespace kernelwire::cuda
