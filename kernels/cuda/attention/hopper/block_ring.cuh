#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/common/attention/params.h"
#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"

namespace kernelwire::cuda::hopper {

// Where a pipeline is after `count` buffers. One count can stand for several rings' cursors, which
// saves registers.
template <int kStages>
CUTE_DEVICE Pipeline<kStages>::Cursor CursorAt(const Pipeline<kStages>&, uint32_t count) {
  return {.stage = static_cast<int>(count % kStages), .lap = count / kStages % 2};
}

// Consecutive blocks of one KV head of one sequence.
struct KeyBlocks {
  int32_t batch;
  int32_t kv_head;
  int32_t kv_begin;  // As in Sequence.
  int32_t kv_len;
  int32_t first_key;
  int32_t blocks;
};

// A ring of pipeline stages in shared memory, each for one block of keys or of values.
template <typename TileType, int kStages>
struct BlockRing {
  using Tile = TileType;
  using Cursor = Pipeline<kStages>::Cursor;

  CUTE_DEVICE void Init(int consumer_warps, int producer_warps = 1) {
    pipeline.Init(consumer_warps, producer_warps);
    Barrier::init(&tail_loaded, 1);
  }

  CUTE_DEVICE Tile& Wait(Cursor at) {
    pipeline.Wait(at);
    return tiles[at.stage];
  }

  Tile tiles[kStages];
  Pipeline<kStages> pipeline;
  uint64_t tail_loaded;
};

// The producer warp that fills a ring by TMA. Each lane copies one box, so a block may span up to
// 32 pages.
template <typename Ring, CacheHint kCacheHint = CacheHint::EVICT_NORMAL>
class BlockLoader {
 public:
  CUTE_DEVICE BlockLoader(const AttentionParams& params, const CUtensorMap& map,
                          const int32_t& box_rows, Ring& ring)
      : params_(params), map_(map), box_rows_(box_rows), ring_(ring) {}

  // Loads params.k or params.v as it is, with whatever lies past the sequence.
  template <bool kOnlyWgmmaReads = false>
  CUTE_DEVICE void Load(const AttentionTensor& cache, const KeyBlocks& key_blocks) {
#pragma unroll 1
    for (int block = 0; block < key_blocks.blocks; ++block, at_.Advance()) {
      const Coordinate from = Locate(cache, key_blocks, key_blocks.first_key + block * Tile::kRows);
      uint64_t* full = ring_.pipeline.Acquire(at_);
      // A barrier alone does not keep TMA behind a consumer's ldmatrix.
      if constexpr (!kOnlyWgmmaReads) cute::tma_store_fence();
      Copy(from, full);
    }
  }

  // Prefetches the first `blocks` blocks into L2.
  CUTE_DEVICE void Prefetch(const AttentionTensor& cache, const KeyBlocks& key_blocks,
                            int blocks) const {
#pragma unroll 1
    for (int block = 0; block < min(key_blocks.blocks, blocks); ++block) {
      const Coordinate from = Locate(cache, key_blocks, key_blocks.first_key + block * Tile::kRows);
      if (Lane() * box_rows_ < Tile::kRows) Tile::Prefetch(map_, from);
    }
  }

  // Also clears the rows past the sequence. They may hold NaN, which a probability of 0 would not
  // cancel.
  CUTE_DEVICE void LoadValues(const KeyBlocks& key_blocks) {
    // TMA itself fills in zeros at the end of the tensor.
    const bool ends_early = params_.page_table != nullptr || key_blocks.kv_len != params_.kv_rows;
#pragma unroll 1
    for (int block = 0; block < key_blocks.blocks; ++block, at_.Advance()) {
      const int key = key_blocks.first_key + block * Tile::kRows;
      const Coordinate from = Locate(params_.v, key_blocks, key);
      uint64_t* full = ring_.pipeline.Acquire(at_);
      const bool is_tail = ends_early && key + Tile::kRows > key_blocks.kv_len;
      Copy(from, is_tail ? &ring_.tail_loaded : full);
      if (!is_tail) continue;

      Barrier::wait(&ring_.tail_loaded, tails_++ % 2);
      ring_.tiles[at_.stage].ClearRows(key_blocks.kv_len - key);
      if (Lane() == 0) Barrier::arrive(full);
    }
  }

 private:
  using Tile = Ring::Tile;

  // Where this lane's box comes from. A page that is past the sequence, or is not in the pool, is
  // outside the tensor map and reads as zeros.
  CUTE_DEVICE Coordinate Locate(const AttentionTensor& cache, const KeyBlocks& key_blocks,
                                int key) const {
    key += Lane() * box_rows_;
    if (params_.page_table == nullptr) {
      return {key_blocks.kv_begin + key, key_blocks.kv_head,
              cache.outer_stride != 0 ? key_blocks.batch : 0};
    }
    if (key >= key_blocks.kv_len) return {0, key_blocks.kv_head, -1};
    const int32_t* pages = params_.page_table + int64_t{key_blocks.batch} * params_.max_pages;
    return {key % params_.kv_rows, key_blocks.kv_head, pages[key / params_.kv_rows]};
  }

  CUTE_DEVICE void Copy(Coordinate from, uint64_t* barrier) {
    if (Lane() == 0) Barrier::arrive_and_expect_tx(barrier, Tile::kBytes);
    __syncwarp();
    const int first_row = Lane() * box_rows_;
    if (first_row < Tile::kRows)
      ring_.tiles[at_.stage].template Load<kCacheHint>(map_, from, first_row, barrier);
  }

  const AttentionParams& params_;
  const CUtensorMap& map_;
  const int32_t& box_rows_;
  Ring& ring_;
  Ring::Cursor at_;
  uint32_t tails_ = 0;
};

}  // namespace kernelwire::cuda::hopper
