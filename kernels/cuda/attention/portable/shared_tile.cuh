#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda {

inline constexpr int kPanelColumns = 64;
inline constexpr int kChunkColumns = 8;  // 16 bytes: what one copy moves.
inline constexpr int kChunksPerPanelRow = kPanelColumns / kChunkColumns;

// The block's dynamic shared memory.
__device__ __forceinline__ std::byte* SharedMemory() {
  extern __shared__ __align__(128) std::byte shared_memory[];
  return shared_memory;
}

// A 16-bit matrix in shared memory, stored as panels of kRows x 64 elements. Chunk p of row r lies
// at position p ^ (r % 8) of its row, so that copies and ldmatrix both avoid bank conflicts.
template <int kRows>
class SharedTile {
 public:
  static constexpr int kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanelBytes = kRows * kRowBytes;

  // `offset` is in bytes from the start of SharedMemory(), and a multiple of 128.
  __device__ __forceinline__ explicit SharedTile(int offset)
      : address_(static_cast<uint32_t>(__cvta_generic_to_shared(SharedMemory())) + offset) {}

  // The same tile from `row` on, which is a multiple of 8.
  __device__ __forceinline__ SharedTile FromRow(int row) const {
    SharedTile rest = *this;
    rest.address_ += row * kRowBytes;
    return rest;
  }

  __device__ __forceinline__ SharedTile FromPanel(int panel) const {
    return FromRow(panel * kRows);
  }

  // Of a chunk of the first panel.
  __device__ __forceinline__ uint32_t Address(int row, int chunk) const {
    return address_ + row * kRowBytes + (chunk ^ (row % 8)) * 16;
  }

  // The 16 x 16 tile (row_tile, column_tile) as the left operand of a product.
  __device__ __forceinline__ MmaFragment Left(int row_tile, int column_tile) const {
    return LoadMatrices<false>(TileAddress(Lane() % 16, Lane() / 16, row_tile, column_tile));
  }
  // As the right operand.
  __device__ __forceinline__ MmaFragment Right(int row_tile, int column_tile) const {
    return LoadMatrices<true>(TileAddress(Lane() % 16, Lane() / 16, row_tile, column_tile));
  }
  // Its transpose as the right operand.
  __device__ __forceinline__ MmaFragment RightTransposed(int row_tile, int column_tile) const {
    const int row = Lane() % 8 + Lane() / 16 * 8;
    return LoadMatrices<false>(TileAddress(row, Lane() / 8 % 2, row_tile, column_tile));
  }

  // The inverse of Left.
  __device__ __forceinline__ void Store(const MmaFragment& fragment, int row_tile,
                                        int column_tile) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t chunk = TileAddress(Lane() / 4 + i % 2 * 8, i / 2, row_tile, column_tile);
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(chunk + Lane() % 4 * 4), "r"(fragment.words[i])
                   : "memory");
    }
  }

 private:
  // Of chunk 0 or 1 of a row of a 16 x 16 tile. With constant tiles, all that is left at run time
  // is one of four addresses per lane, plus an immediate.
  __device__ __forceinline__ uint32_t TileAddress(int row, int chunk, int row_tile,
                                                  int column_tile) const {
    return (Address(row, chunk) ^ (column_tile % 4 * 32)) + row_tile * 16 * kRowBytes +
           column_tile / 4 * kPanelBytes;
  }

  template <bool kTranspose>
  __device__ __forceinline__ static MmaFragment LoadMatrices(uint32_t address) {
    MmaFragment fragment;
    uint32_t* w = fragment.words;
    if constexpr (kTranspose) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "r"(address));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "r"(address));
    }
    return fragment;
  }

  uint32_t address_;
};

// Adds to `scores` what 16 columns contribute to queries x keys^T.
template <DataType kType, int kQueryRows, int kKeys, int kRowTiles, int kKeyTiles>
__device__ __forceinline__ void AddScores(SharedTile<kQueryRows> queries, SharedTile<kKeys> keys,
                                          int column_tile,
                                          Accumulator<kRowTiles, kKeyTiles>& scores) {
  MmaFragment left[kRowTiles];
#pragma unroll
  for (int i = 0; i < kRowTiles; ++i) left[i] = queries.Left(i, column_tile);
#pragma unroll
  for (int j = 0; j < kKeyTiles; ++j) {
    const MmaFragment right = keys.RightTransposed(j, column_tile);
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) MultiplyAdd<kType>(left[i], right, scores, i, j);
  }
}

}  // namespace kernelwire::cuda
