#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/block_ring.cuh"

namespace kernelwire::cuda::hopper {

// The warp that fills a ring from pages that are too small for TMA's boxes. Each lane looks up some
// rows of a block, and the warp then copies them with cp.async. Rows past the sequence, and those
// of a page that is not in the pool, read as zeros. The tensor cores see the rows only after a
// reader has called cute::tma_store_fence.
template <typename Ring>
class RowGatherer {
 public:
  CUTE_DEVICE RowGatherer(const AttentionParams& params, const AttentionTensor& cache, int columns,
                          Ring& ring)
      : params_(params),
        cache_(cache),
        element_bytes_(BitsOf(cache.type) / 8),
        row_bytes_(columns * element_bytes_),
        ring_(ring) {}

  CUTE_DEVICE void Load(const KeyBlocks& key_blocks) {
#pragma unroll 1
    for (int block = 0; block < key_blocks.blocks; ++block, at_.Advance()) {
      uintptr_t rows[Tile::kRows / kWarpSize];
#pragma unroll
      for (int i = 0; i < Tile::kRows / kWarpSize; ++i) {
        rows[i] =
            Locate(key_blocks, key_blocks.first_key + block * Tile::kRows + i * kWarpSize + Lane());
      }
      uint64_t* full = ring_.pipeline.Acquire(at_);
#pragma unroll
      for (int i = 0; i < Tile::kRows / kWarpSize; ++i) Copy(rows[i], i * kWarpSize);
      // Each lane holds the barrier up until its copies have landed.
      asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];"
                   :
                   : "r"(cute::cast_smem_ptr_to_uint(full))
                   : "memory");
      __syncwarp();
      if (Lane() == 0) Barrier::arrive(full);
    }
  }

 private:
  using Tile = Ring::Tile;
  static constexpr int kRowUnits = Tile::kRowBytes / sizeof(uint4);

  // The address of a key's row, or 0.
  CUTE_DEVICE uintptr_t Locate(const KeyBlocks& key_blocks, uint32_t key) const {
    if (key >= key_blocks.kv_len) return 0;
    const uint32_t page_size = params_.kv_rows;
    const uint32_t page =
        params_.page_table[int64_t{key_blocks.batch} * params_.max_pages + key / page_size];
    if (page >= params_.pages) return 0;
    return reinterpret_cast<uintptr_t>(cache_.data) +
           cache_.Offset(page, key % page_size, key_blocks.kv_head) * element_bytes_;
  }

  // The rows that the lanes have located, to `first_row` of the tile and on.
  CUTE_DEVICE void Copy(uintptr_t located, int first_row) {
    const int unit = Lane() % kRowUnits;
    const int byte = unit * sizeof(uint4);
#pragma unroll 4
    for (int first = 0; first < kWarpSize; first += kWarpSize / kRowUnits) {
      const int row = first + Lane() / kRowUnits;
      const uintptr_t from = __shfl_sync(~0U, located, row);
      const bool exists = from != 0 && byte < row_bytes_;
      asm volatile(
          "cp.async.cg.shared.global [%0], [%1], 16, %2;"
          :
          : "r"(cute::cast_smem_ptr_to_uint(&ring_.tiles[at_.stage].At(first_row + row, unit))),
            "l"(exists ? from + byte : reinterpret_cast<uintptr_t>(params_.q.data)),
            "r"(exists ? 16 : 0)
          : "memory");
    }
  }

  const AttentionParams& params_;
  const AttentionTensor& cache_;
  const int element_bytes_;
  const int row_bytes_;
  Ring& ring_;
  Ring::Cursor at_;
};

}  // namespace kernelwire::cuda::hopper
