#pragma once

// Where RoPE and the cache appends find a row's position, and its slot in a cache.

#include <cstdint>
#include <cute/config.hpp>

#include "kernels/cuda/matmul/hopper/linear.h"

namespace kernelwire::cuda::hopper {

CUTE_DEVICE bool IsIn(HeadRange heads, int column) {
  return static_cast<uint32_t>(column - heads.first_column) < static_cast<uint32_t>(heads.columns);
}

// A row as a token of a sequence.
struct Token {
  CUTE_DEVICE Token(const Linear& linear, uint32_t row)
      : sequence(linear.tokens == 1 ? row : row / linear.tokens),
        index(row - sequence * linear.tokens) {}

  CUTE_DEVICE int32_t LookUp(const TokenTable& table, uint32_t entry) const {
    return table.data[sequence * table.sequence_stride + entry * table.token_stride];
  }

  uint32_t sequence;
  uint32_t index;
};

// Where a token's row of the cache begins, or -1 after a bad index.
CUTE_DEVICE int64_t CacheRow(const CacheWrite& append, Token token, int start, int tokens) {
  if (!append.faults.Check(IndexKind::kPosition, start, 0, append.capacity - tokens)) return -1;
  int outer = static_cast<int>(token.sequence);
  uint32_t slot = start + token.index;
  if (append.page_table.data != nullptr) {
    outer = token.LookUp(append.page_table, slot / append.page_size);
    slot %= append.page_size;
    if (!append.faults.Check(IndexKind::kPage, outer, 0, append.pages - 1)) return -1;
  }
  return outer * append.outer_stride + slot * append.cache.stride;
}

// What a column of a row needs of the token's indices.
struct HeadIndices {
  // Starts to load them.
  CUTE_DEVICE void Fetch(const Linear& linear, int row, int column) {
    const Token token(linear, row);
    if (IsIn(linear.rotation.heads, column))
      position = token.LookUp(linear.rotation.positions, token.index);
    for (int i = 0; i < 2; ++i) {
      const CacheWrite& append = linear.appends[i];
      if (IsIn(append.heads, column)) starts[i] = token.LookUp(append.starts, 0);
    }
  }

  // Whether RoPE turns the column, by this entry of the tables' row `position`.
  CUTE_DEVICE bool Turns(const Linear& linear, int column, int angle) const {
    const Rotation& rotation = linear.rotation;
    return IsIn(rotation.heads, column) && angle < rotation.pairs &&
           rotation.faults.Check(IndexKind::kPosition, position, 0, rotation.table_rows - 1);
  }

  // The CacheRow of append i, or -1 if it does not take the column.
  CUTE_DEVICE int64_t Slot(const Linear& linear, int i, int row, int column) const {
    const CacheWrite& append = linear.appends[i];
    if (!IsIn(append.heads, column)) return -1;
    return CacheRow(append, Token(linear, row), starts[i], linear.tokens);
  }

  int position = 0;
  int starts[2] = {};
};

}  // namespace kernelwire::cuda::hopper
