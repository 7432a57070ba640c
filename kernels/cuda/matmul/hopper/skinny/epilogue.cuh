#pragma once

// The epilogue of the skinny kernel and the GEMV kernel. A thread takes two columns of one row
// through it.

#include <cstdint>

#include "kernels/common/matmul.h"
#include "kernels/cuda/matmul/hopper/heads.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"
#include "kernels/cuda/matmul/hopper/skinny/arguments.cuh"

namespace kernelwire::cuda::hopper {

class PairEpilogue {
 public:
  // Starts to load what Write will need. It does not wait, so it can come before the main loop.
  CUTE_DEVICE void Fetch(const SkinnyArguments& arguments, int row, const ColumnPair& pair) {
    const Linear& linear = arguments.linear;
    for (int i = 0; i < 2; ++i) {
      const Rows& bias = BiasOf(linear, i);
      if (bias.data != nullptr) biases_[i] = FetchCode(bias, pair.columns[i]);
      if (linear.residual.data != nullptr)
        residuals_[i] = FetchCode(linear.residual, row * linear.residual.stride + pair.columns[i]);
    }
    if (linear.head_dim != 0) indices_.Fetch(linear, row, pair.columns[0]);
  }

  CUTE_DEVICE void Write(const SkinnyArguments& arguments, int row, const ColumnPair& pair,
                         float2 sums) const {
    const Linear& linear = arguments.linear;
    float numbers[] = {sums.x, sums.y};
    for (int i = 0; i < 2; ++i) numbers[i] += Decode(BiasOf(linear, i), biases_[i]);
    const float up = numbers[1];
    if (linear.epilogue.activation != Activation::kNone) Activate(linear.epilogue, numbers);
    if (arguments.gated) numbers[0] = numbers[1] = numbers[0] * up;
    if (linear.residual.data != nullptr) {
      for (int i = 0; i < 2; ++i) numbers[i] += Decode(linear.residual, residuals_[i]);
    }
    Store(linear.c, row * linear.c.stride, pair, {numbers[0], numbers[1]});
    if (linear.head_dim != 0) WriteHeads(arguments, row, pair, {numbers[0], numbers[1]});
  }

 private:
  CUTE_DEVICE static const Rows& BiasOf(const Linear& linear, int i) {
    return i == 0 ? linear.weights.bias : linear.up.bias;
  }

  CUTE_DEVICE static void Store(const Rows& to, int64_t row_offset, const ColumnPair& pair,
                                float2 numbers) {
    StoreNumber(to, row_offset + pair.columns[0], numbers.x);
    StoreNumber(to, row_offset + pair.columns[1], numbers.y);
  }

  // RoPE and the cache appends. The angle is on its way while the pages are looked up.
  CUTE_DEVICE void WriteHeads(const SkinnyArguments& arguments, int row, const ColumnPair& pair,
                              float2 plain) const {
    const Linear& linear = arguments.linear;
    const Rotation& rotation = linear.rotation;
    const int column = pair.columns[0];
    const int in_head = column - arguments.head_pairs.div(column / 2) * linear.head_dim;
    const int angle = in_head < arguments.split_pairs ? in_head : in_head / 2;
    const bool turns = indices_.Turns(linear, column, angle);
    uint32_t cos_code = 0, sin_code = 0;
    if (turns) {
      cos_code = FetchCode(rotation.cos, indices_.position * rotation.cos.stride + angle);
      sin_code = FetchCode(rotation.sin, indices_.position * rotation.sin.stride + angle);
    }
    const int64_t slots[] = {indices_.Slot(linear, 0, row, column),
                             indices_.Slot(linear, 1, row, column)};

    const float cos = Decode(rotation.cos, cos_code);
    const float sin = Decode(rotation.sin, sin_code);
    const float2 rotated =
        turns ? float2{plain.x * cos - plain.y * sin, plain.y * cos + plain.x * sin} : plain;
    if (IsIn(rotation.heads, column))
      Store(rotation.y, row * rotation.y.stride - rotation.heads.first_column, pair, rotated);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const CacheWrite& append = linear.appends[i];
      if (slots[i] < 0) continue;
      Store(append.cache, slots[i] - append.heads.first_column, pair,
            append.rotated ? rotated : plain);
    }
  }

  uint32_t biases_[2] = {};
  uint32_t residuals_[2] = {};
  HeadIndices indices_;
};

}  // namespace kernelwire::cuda::hopper
