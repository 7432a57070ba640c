#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>

#include "kernels/cuda/matmul/hopper/row_norm.cuh"
#include "kernels/cuda/matmul/hopper/skinny/config.cuh"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda::hopper {

// The rows that the weights meet: a, through L1, or its one row normalized into shared memory.
template <typename Format, typename Shape>
class Activations {
 public:
  // Starts to copy the norm's scale to where the normalized row will replace it.
  CUTE_DEVICE explicit Activations(const Linear& linear)
      : linear_(linear),
        vectors_(static_cast<const uint4*>(linear.a.data)),
        stride_(linear.a.stride / kVectorElements) {
    const auto* scale = static_cast<const uint4*>(linear.norm.scale);
    if (!IsNormed() || scale == nullptr) return;
    ForEachVector<Shape::kThreads>(linear, [&](int index) {
      __pipeline_memcpy_async(&Normed(index), scale + index, sizeof(uint4));
    });
    __pipeline_commit();
  }

  // Called by the whole block, once the earlier kernels have written a.
  CUTE_DEVICE void Prepare() const {
    if (!IsNormed()) return;
    const auto scale_of = [](int index) {
      __pipeline_wait_prior(0);
      return Normed(index);
    };
    NormalizeRow<Format::kType, Shape::kThreads>(
        linear_, 0, scale_of, [](int index, uint4 vector) { Normed(index) = vector; });
    __syncthreads();
  }

  // Eight elements of this lane's row of a group. Rows past the last repeat it.
  CUTE_DEVICE const uint4* Find(int group, uint32_t index) const {
    const int row =
        Shape::kOneRow ? 0 : min(group * 8 + Lane() / 4, static_cast<int>(linear_.rows) - 1);
    return IsNormed() ? &Normed(index) : &vectors_[row * stride_ + index];
  }

 private:
  CUTE_DEVICE bool IsNormed() const { return Shape::kOneRow && linear_.norm.present; }

  // Neighbouring lanes read vectors that are kVectors apart. This puts them in different banks.
  CUTE_DEVICE static uint4& Normed(uint32_t index) {
    extern __shared__ uint4 normed[];
    return normed[index ^ (index / 8 % Format::kVectors)];
  }

  const Linear& linear_;
  const uint4* const vectors_;
  const int64_t stride_;
};

}  // namespace kernelwire::cuda::hopper
