#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/block_ring.cuh"
#include "kernels/cuda/attention/hopper/decode/arguments.cuh"
#include "kernels/cuda/attention/hopper/decode/copy.cuh"
#include "kernels/cuda/attention/hopper/decode/grid.cuh"

namespace kernelwire::cuda::hopper {

// The warp that fills a ring from pages that are too small for TMA's boxes, or rows that are
// not aligned for it. Each lane looks up some
// rows, a block ahead, and the warp then copies them with cp.async. Rows past the sequence, and
// those of a page that is not in the pool, read as zeros. wgmma sees the rows only after a reader
// has called cute::tma_store_fence.
template <typename Config>
class RowGatherer {
 public:
  CUTE_DEVICE RowGatherer(const DecodeArguments& arguments, const AttentionTensor& cache,
                          int columns, Config::Ring& ring)
      : arguments_(arguments),
        params_(arguments.params),
        cache_(cache),
        row_bytes_(columns * kElementBytes),
        ring_(ring) {}

  CUTE_DEVICE void Load(const KeyBlocks& key_blocks) {
    const int32_t* table = params_.page_table + int64_t{key_blocks.batch} * params_.max_pages;
    const int end = min(key_blocks.kv_len, key_blocks.first_key + key_blocks.blocks * Tile::kRows);
    const auto page_of = [&](int key) {
      if (key >= end) return -1;
      return IsPaged() ? table[arguments_.page_size.div(key)] : key_blocks.batch;
    };
    int key = key_blocks.first_key + Lane();
    int32_t pages[kRowsPerLane];
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) pages[i] = page_of(key + i * kWarpSize);
#pragma unroll 1
    for (int block = 0; block < key_blocks.blocks; ++block, at_.Advance()) {
      uintptr_t rows[kRowsPerLane];
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i, key += kWarpSize) {
        rows[i] =
            Locate(pages[i], IsPaged() ? arguments_.page_size.rem(key) : key_blocks.kv_begin + key);
        pages[i] = page_of(key + Tile::kRows);
      }
      uint64_t* full = ring_.pipeline.Acquire(at_);
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
        Config::kFp8&& arguments_.copies_halves ? Copy<Config::kFp8>(rows[i], i * kWarpSize)
                                                : Copy<false>(rows[i], i * kWarpSize);
      }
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
  using Tile = Config::Ring::Tile;
  static constexpr int kElementBytes = BytesOf(Config::kCacheType, 1);
  static constexpr int kRowsPerLane = Tile::kRows / kWarpSize;
  // One instruction copies a panel's width of several rows.
  static constexpr int kLanesPerRow = Tile::kPanelRowUnits;
  static constexpr uintptr_t kAbsent = 1;  // No row's address is odd.

  CUTE_DEVICE bool IsPaged() const { return params_.page_table != nullptr; }

  // Without pages, each sequence counts as one.
  CUTE_DEVICE uintptr_t Locate(uint32_t page, int row) const {
    if (page >= (IsPaged() ? params_.pages : params_.batch)) {
      return reinterpret_cast<uintptr_t>(params_.q.data) | kAbsent;
    }
    return reinterpret_cast<uintptr_t>(cache_.data) +
           cache_.Offset(page, row, KvHead()) * kElementBytes;
  }

  // The rows that the lanes have located, to `first_row` of the tile and on.
  template <bool kInHalves>
  CUTE_DEVICE void Copy(uintptr_t located, int first_row) {
    const uint32_t unit = Lane() % kLanesPerRow;
    const uint32_t tile = cute::cast_smem_ptr_to_uint(&ring_.tiles[at_.stage]);
#pragma unroll
    for (int first = 0; first < kWarpSize; first += kWarpSize / kLanesPerRow) {
      const uint32_t row = first + Lane() / kLanesPerRow;
      const uintptr_t from = __shfl_sync(~0U, located, row);
      const uint32_t to = tile + (first_row + row) * kPanelBytes + (unit ^ row % 8) * 16;
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const int byte = panel * kPanelBytes + unit * 16;
        CopyUnit<kInHalves>(to + panel * Tile::kPanelUnits * 16,
                            reinterpret_cast<const char*>(from & ~kAbsent) + byte,
                            (from & kAbsent) != 0 ? 0 : row_bytes_ - byte);
      }
    }
  }

  const DecodeArguments& arguments_;
  const AttentionParams& params_;
  const AttentionTensor& cache_;
  const int row_bytes_;
  Config::Ring& ring_;
  Config::Ring::Cursor at_;
};

}  // namespace kernelwire::cuda::hopper
