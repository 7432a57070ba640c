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

}  // namespace kernelwire::cuda::hopper
