#pragma once

// The small copies around an FP8 product, which give cuBLASLt the layouts that it wants.

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/common/matmul.h"

namespace kernelwire::cuda {

// Writes `count` columns of scales, from `first` on, as rows of `leading` float32. The padding is
// 1, and so is an absent source.
struct ScaleCopy {
  KW_HOST_DEVICE int64_t items() const {
    return target == nullptr ? 0 : source.rows.size * leading;
  }

  KW_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t column = item % leading;
    const bool has_source = source.present() && column < count;
    target[item] = has_source ? source.Row(item / leading).Load<float>(first + column) : 1;
  }

  Matrix source;
  int64_t first = 0;
  int64_t count = 0;
  int64_t leading = 0;
  float* target = nullptr;  // Null copies nothing.
};

// Copies `rows` rows, and follows them with `padding` rows of zeros. All start and end on a
// multiple of 16 bytes.
struct RowCopy {
  struct alignas(16) Vector {
    std::array<uint32_t, 4> words;
  };
  static constexpr int64_t kVectorBytes = sizeof(Vector);

  KW_HOST_DEVICE int64_t items() const { return (rows + padding) * (row_bytes / kVectorBytes); }

  KW_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t row = item * kVectorBytes / row_bytes;
    const int64_t offset = item * kVectorBytes - row * row_bytes;
    Vector vector = {};
    if (row < rows)
      vector = *reinterpret_cast<const Vector*>(source + row * source_stride + offset);
    *reinterpret_cast<Vector*>(target + row * target_stride + offset) = vector;
  }

  const std::byte* source = nullptr;
  int64_t source_stride = 0;  // In bytes, like the next.
  std::byte* target = nullptr;
  int64_t target_stride = 0;
  int64_t row_bytes = 0;
  int64_t rows = 0;
  int64_t padding = 0;
};

// Up to three copies in one launch.
struct Rearrangement {
  int64_t items() const { return rows.items() + a_scale.items() + b_scale.items(); }

  KW_HOST_DEVICE void operator()(int64_t item) const {
    if (item < rows.items()) return rows(item);
    item -= rows.items();
    const bool is_a = item < a_scale.items();
    (is_a ? a_scale : b_scale)(is_a ? item : item - a_scale.items());
  }

  RowCopy rows;
  ScaleCopy a_scale;
  ScaleCopy b_scale;
};

// Launches nothing if there is nothing to copy.
cudaError_t LaunchRearrangement(const Rearrangement& work, cudaStream_t stream);

}  // namespace kernelwire::cuda
