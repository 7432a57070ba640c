#pragma once

// The epilogue of the skinny kernel. A thread takes two columns of one row through it.

#include <cstdint>

#include "kernels/common/matmul.h"
#include "kernels/cuda/matmul/hopper/heads.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"
#include "kernels/cuda/matmul/hopper/skinny/config.cuh"

namespace kernelwire::cuda::hopper {

// With a gate, both are the same column, in the weights and in `up`.
struct ColumnPair {
  CUTE_DEVICE void Add(const Rows& first, const Rows& second, int row) {
    const uint32_t codes[] = {
        first.data == nullptr ? 0 : FetchCode(first, row * first.stride + columns[0]),
        second.data == nullptr ? 0 : FetchCode(second, row * second.stride + columns[1])};
    numbers[0] += Decode(first, codes[0]);
    numbers[1] += Decode(second, codes[1]);
  }

  CUTE_DEVICE void Store(const Rows& to, int64_t row_offset) const {
    for (int i = 0; i < 2; ++i) StoreNumber(to, row_offset + columns[i], numbers[i]);
  }

  int columns[2];
  float numbers[2];
};

// RoPE and the cache appends.
CUTE_DEVICE void WriteHeads(const SkinnyArguments& arguments, int row, const ColumnPair& pair) {
  const Linear& linear = arguments.linear;
  const Rotation& rotation = linear.rotation;
  const Token token(linear, row);

  ColumnPair rotated = pair;
  if (IsIn(rotation.heads, pair.columns[0])) {
    const int position = token.LookUp(rotation.positions, token.index);
    const int in_head =
        pair.columns[0] - arguments.head_pairs.div(pair.columns[0] / 2) * linear.head_dim;
    const int angle = in_head < arguments.split_pairs ? in_head : in_head / 2;
    if (angle < rotation.pairs) {
      ColumnPair turn{.columns = {angle, angle}};  // The cosine and the sine.
      if (rotation.faults.Check(IndexKind::kPosition, position, 0, rotation.table_rows - 1)) {
        turn.Add(rotation.cos, rotation.sin, position);
      }
      rotated.numbers[0] = pair.numbers[0] * turn.numbers[0] - pair.numbers[1] * turn.numbers[1];
      rotated.numbers[1] = pair.numbers[1] * turn.numbers[0] + pair.numbers[0] * turn.numbers[1];
    }
    rotated.Store(rotation.y, row * rotation.y.stride - rotation.heads.first_column);
  }
#pragma unroll 1
  for (const CacheWrite& append : linear.appends) {
    if (!IsIn(append.heads, pair.columns[0])) continue;
    const int64_t offset = CacheRow(append, token, token.LookUp(append.starts, 0), linear.tokens);
    const ColumnPair written = append.rotated ? rotated : pair;
    if (offset >= 0) written.Store(append.cache, offset - append.heads.first_column);
  }
}

CUTE_DEVICE void WritePair(const SkinnyArguments& arguments, int row, ColumnPair pair) {
  const Linear& linear = arguments.linear;
  if (linear.weights.bias.data != nullptr || linear.up.bias.data != nullptr)
    pair.Add(linear.weights.bias, linear.up.bias, 0);
  const float up = pair.numbers[1];
  if (linear.epilogue.activation != Activation::kNone) Activate(linear.epilogue, pair.numbers);
  if (arguments.gated) pair.numbers[0] = pair.numbers[1] = pair.numbers[0] * up;
  if (linear.residual.data != nullptr) pair.Add(linear.residual, linear.residual, row);
  pair.Store(linear.c, row * linear.c.stride);
  if (linear.head_dim != 0) WriteHeads(arguments, row, pair);
}

}  // namespace kernelwire::cuda::hopper
