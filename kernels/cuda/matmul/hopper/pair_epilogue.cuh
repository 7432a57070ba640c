#pragma once

// The epilogue of a linear layer with few rows. A thread finishes a pair of columns of one row: a
// gate and its `up`, the two that RoPE mixes, or else two neighbours.

#include <cutlass/fast_math.h>

#include <algorithm>
#include <cstdint>

#include "kernels/common/matmul.h"
#include "kernels/cuda/matmul/hopper/heads.cuh"
#include "kernels/cuda/matmul/hopper/linear.h"
#include "kernels/cuda/matmul/hopper/numbers.cuh"

namespace kernelwire::cuda::hopper {

// How a layer's columns form pairs.
struct Pairing {
  static Pairing Of(const Linear& linear) {
    const bool gated = linear.up.values != nullptr;
    return {.gated = gated,
            .pairs = gated ? linear.columns : CeilDiv(linear.columns, 2),
            .last_column = linear.columns - 1,
            .split_pairs = linear.rotation.interleaved ? 0 : linear.rotation.pairs,
            .head_pairs = std::max(linear.head_dim / 2, 1)};
  }

  // With a gate, the second is a column of `up`. Pairs past the last repeat its last column.
  CUTE_DEVICE int2 ColumnsOf(int pair) const {
    int2 columns = gated ? int2{pair, pair} : int2{2 * pair, 2 * pair + 1};
    if (split_pairs != 0) {
      const int in_head = head_pairs.rem(pair);
      if (in_head < split_pairs) columns = {2 * pair - in_head, 2 * pair - in_head + split_pairs};
    }
    return {min(columns.x, last_column), min(columns.y, last_column)};
  }

  bool gated;
  int32_t pairs;
  int32_t last_column;
  int32_t split_pairs;  // The first so many pairs of a head have their columns this far apart.
  cutlass::FastDivmod head_pairs;
};

class PairEpilogue {
 public:
  // Does all that needs no sums, so that it can run while they are being made.
  CUTE_DEVICE PairEpilogue(const Linear& linear, const Pairing& pairing, int row, int pair)
      : linear_(linear), gated_(pairing.gated) {
    const auto [first, second] = pairing.ColumnsOf(pair);
    distance_ = second - first;
    const Rows* const biases[] = {&linear.weights.bias,
                                  gated_ ? &linear.up.bias : &linear.weights.bias};
    const Rows& residual = linear.residual;
    uint32_t bias_codes[2] = {}, residual_codes[2] = {};
    for (int i = 0; i < 2; ++i) {
      const int column = i == 0 ? first : second;
      if (biases[i]->data != nullptr) bias_codes[i] = FetchCode(*biases[i], column);
      if (residual.data != nullptr)
        residual_codes[i] = FetchCode(residual, row * residual.stride + column);
    }
    c_ = At(linear.c, row * linear.c.stride + first);
    if (linear.head_dim != 0) FindHeads(row, first, pairing.head_pairs.rem(pair));
    for (int i = 0; i < 2; ++i) {
      biases_[i] = Decode(*biases[i], bias_codes[i]);
      residuals_[i] = residual.data != nullptr ? Decode(residual, residual_codes[i]) : -0.0F;
      asm volatile("" : "+f"(biases_[i]), "+f"(residuals_[i]));
    }
  }

  CUTE_DEVICE void Write(float2 sums) const {
    float numbers[] = {sums.x + biases_[0], sums.y + biases_[1]};
    const float up = numbers[1];
    if (linear_.epilogue.activation != Activation::kNone) Activate(linear_.epilogue, numbers);
    if (gated_) numbers[0] = numbers[1] = numbers[0] * up;
    const float2 plain = {numbers[0] + residuals_[0], numbers[1] + residuals_[1]};
    Store(c_, plain);
    if (linear_.head_dim == 0) return;
    const float2 rotated =
        turns_ ? float2{plain.x * cos_ - plain.y * sin_, plain.y * cos_ + plain.x * sin_} : plain;
    Store(y_, rotated);
    for (int i = 0; i < 2; ++i) Store(slots_[i], linear_.appends[i].rotated ? rotated : plain);
  }

 private:
  CUTE_DEVICE static Rows At(const Rows& rows, int64_t index) {
    Rows at = {static_cast<uint16_t*>(rows.data) + (index << (rows.type == DataType::kFloat32)),
               rows.type};
    asm volatile("" : "+l"(at.data));
    return at;
  }

  CUTE_DEVICE void Store(const Rows& to, float2 numbers) const {
    if (to.data == nullptr) return;
    StoreNumber(to, 0, numbers.x);
    StoreNumber(to, distance_, numbers.y);
  }

  // RoPE and the cache appends. The angle is on its way while the pages are looked up.
  CUTE_DEVICE void FindHeads(int row, int column, int angle) {
    const Rotation& rotation = linear_.rotation;
    HeadIndices indices;
    indices.Fetch(linear_, row, column);
    turns_ = indices.Turns(linear_, column, angle);
    uint32_t cos_code = 0, sin_code = 0;
    if (turns_) {
      cos_code = FetchCode(rotation.cos, indices.position * rotation.cos.stride + angle);
      sin_code = FetchCode(rotation.sin, indices.position * rotation.sin.stride + angle);
    }
    if (IsIn(rotation.heads, column))
      y_ = At(rotation.y, row * rotation.y.stride + column - rotation.heads.first_column);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const CacheWrite& append = linear_.appends[i];
      const int64_t slot = indices.Slot(linear_, i, row, column);
      if (slot >= 0) slots_[i] = At(append.cache, slot + column - append.heads.first_column);
    }
    cos_ = Decode(rotation.cos, cos_code);
    sin_ = Decode(rotation.sin, sin_code);
  }

  const Linear& linear_;
  bool gated_;
  uint32_t distance_;  // From the first column to the second.
  float biases_[2];
  float residuals_[2];
  bool turns_ = false;
  float cos_ = 0;
  float sin_ = 0;
  // Where the first column goes, if anywhere.
  Rows c_, y_, slots_[2];
};

}  // namespace kernelwire::cuda::hopper
