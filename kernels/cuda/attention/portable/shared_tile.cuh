#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda {

inline constexpr int kChunkBytes = 16;  // What one copy moves.
inline constexpr int kChunksPerPanelRow = 8;
// A step of K is two chunks, whatever the type.
inline constexpr int kStepsPerPanel = kChunksPerPanelRow / 2;
template <DataType kType>
inline constexpr int kChunkColumns = kChunkBytes * 8 / BitsOf(kType);
template <DataType kType>
inline constexpr int kPanelColumns = kChunksPerPanelRow * kChunkColumns<kType>;

// The block's dynamic shared memory.
__device__ __forceinline__ std::byte* SharedMemory() {
  extern __shared__ __align__(128) std::byte shared_memory[];
  return shared_memory;
}

// A matrix in shared memory, stored as panels of kRows x 128 bytes. Chunk p of row r lies at
// position p ^ (r % 8) of its row, so that copies and ldmatrix both avoid bank conflicts.
template <int kRows>
class SharedTile {
 public:
  static constexpr int kRowBytes = kChunksPerPanelRow * kChunkBytes;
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

  __device__ __forceinline__ MmaFragment Chunk(int row, int chunk) const {
    MmaFragment fragment;
    uint32_t* w = fragment.words;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(Address(row, chunk)));
    return fragment;
  }

  // The tile (row_tile, column_tile), of 16 rows and two chunks, as the left operand of a product.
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
  // Of chunk 0 or 1 of a row of a tile. With constant tiles, all that is left at run time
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

}  // namespace kernelwire::cuda
