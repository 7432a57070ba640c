#pragma once

#include <cstdint>

#include "base/narrow_float.h"
#include "kernels/common/half_pair.h"
#include "kernels/cuda/attention/portable/query_tile.cuh"
#include "kernels/cuda/attention/portable/shared_tile.cuh"

namespace kernelwire::cuda {

// Ends a group of this thread's copies. The group may be empty.
__device__ __forceinline__ void CommitCopies() { asm volatile("cp.async.commit_group;"); }

// Copies rows of q, k and v into SharedTiles of kType, with all kThreads of the block. Whatever
// lies outside the tile's rows, its keys or the head_dim is never read, and becomes zero.
template <DataType kType, int kThreads, int kQueryRows>
class TileLoader {
 public:
  __device__ __forceinline__ TileLoader(const AttentionParams& params,
                                        const QueryTile<kQueryRows>& tile)
      : params_(params), tile_(tile) {}

  __device__ __forceinline__ void LoadQueries(SharedTile<kQueryRows> to, int panels) const {
    const auto* q = static_cast<const uint16_t*>(params_.q.data);
#pragma unroll
    for (int pass = 0; pass < kQueryRows / kRowsPerPass; ++pass) {
      const int32_t row = tile_.first_row + pass * kRowsPerPass + Row();
      const bool exists = row < tile_.sequence.q_len;
      const uint16_t* from = q + (exists ? tile_.RowOffset(params_.q, row) : 0);
      for (int panel = 0; panel < panels; ++panel) {
        const int column = Column() + panel * kPanelColumns;
        CopyChunk(Target(to, pass, panel), from + column, exists && column < params_.head_dim);
      }
    }
  }

  // kPanels of `cache`, which is params.k or params.v, from (first_key, first_column) on.
  template <int kPanels, int kKeys>
  __device__ __forceinline__ void LoadKeys(SharedTile<kKeys> to, const AttentionTensor& cache,
                                           int32_t head_dim, int32_t first_key,
                                           int32_t first_column = 0) const {
    const int32_t column = first_column + Column();
    if (cache.type != kType || !AreAdjacent(first_key, kKeys)) {
      return LoadScattered<kPanels>(to, cache, head_dim, first_key, column);
    }
    const auto* from = static_cast<const uint16_t*>(cache.data) + Offset(cache, first_key) +
                       Row() * cache.row_stride + column;
#pragma unroll
    for (int pass = 0; pass < kKeys / kRowsPerPass; ++pass) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        CopyChunk(Target(to, pass, panel), from + panel * kPanelColumns,
                  column + panel * kPanelColumns < head_dim);
      }
      from += kRowsPerPass * cache.row_stride;
    }
  }

  // Waits for all but the last kPending groups of copies, which must complete `tile`, loaded from
  // `cache`. It includes a __syncthreads(), so what was read before it may be overwritten after it.
  template <int kPanels, int kPending, int kKeys>
  __device__ __forceinline__ void Await(SharedTile<kKeys> tile,
                                        const AttentionTensor& cache) const {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
    if (cache.type != kType) {
      // Panels follow each other, so passes can run on through them.
#pragma unroll 1
      for (int pass = 0; pass < kPanels * kKeys / kRowsPerPass; ++pass) {
        const uint32_t chunk = Target(tile, pass, 0);
        cache.type == DataType::kFp8E4M3 ? Widen<E4M3Format>(chunk) : Widen<E5M2Format>(chunk);
      }
    }
    __syncthreads();
  }

 private:
  static constexpr int kRowsPerPass = kThreads / kChunksPerPanelRow;

  // This thread's chunk in the first pass over the first panel.
  __device__ __forceinline__ static int Row() {
    return static_cast<int>(threadIdx.x / kChunksPerPanelRow);
  }
  __device__ __forceinline__ static int Chunk() {
    return static_cast<int>(threadIdx.x % kChunksPerPanelRow);
  }
  __device__ __forceinline__ static int Column() { return Chunk() * kChunkColumns; }

  template <int kRows>
  __device__ __forceinline__ static uint32_t Target(SharedTile<kRows> to, int pass, int panel) {
    return to.Address(Row(), Chunk()) + pass * kRowsPerPass * SharedTile<kRows>::kRowBytes +
           panel * SharedTile<kRows>::kPanelBytes;
  }

  __device__ __forceinline__ static void CopyChunk(uint32_t to, const void* from, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(exists ? 16 : 0));
  }

  // FP8 arrives in the first half of its chunk, and the thread that copied it widens it in place.
  __device__ __forceinline__ static void CopyHalfChunk(uint32_t to, const void* from, bool exists) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from),
                 "r"(exists ? 8 : 0));
  }

  // Out of line, or the main loop would spill registers.
  template <typename Format>
  __device__ __noinline__ static void Widen(uint32_t chunk) {
    uint64_t codes = 0;
    asm volatile("ld.shared.b64 %0, [%1];" : "=l"(codes) : "r"(chunk));
    const auto element = [&](int i) {
      return Format::Decode(static_cast<uint8_t>(codes >> 8 * i));
    };
    const auto pair = [&](int i) { return EncodePair<kType>(element(2 * i), element(2 * i + 1)); };
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(chunk), "r"(pair(0)),
                 "r"(pair(1)), "r"(pair(2)), "r"(pair(3)));
  }

  __device__ __forceinline__ int64_t Offset(const AttentionTensor& cache, int32_t key) const {
    return KeyOffset(params_, cache, tile_.sequence, tile_.batch, tile_.kv_head, key);
  }

  // Whether all these keys are wanted, and one row stride apart.
  __device__ __forceinline__ bool AreAdjacent(int32_t first_key, int count) const {
    if (first_key < tile_.keys.begin || first_key + count > tile_.keys.end) return false;
    return params_.page_table == nullptr || first_key % params_.kv_rows + count <= params_.kv_rows;
  }

  // The slow path, for edges, small pages and FP8. Its loops stay rolled, to keep the main loop
  // small.
  template <int kPanels, int kKeys>
  __device__ __forceinline__ void LoadScattered(SharedTile<kKeys> to, const AttentionTensor& cache,
                                                int32_t head_dim, int32_t first_key,
                                                int32_t first_column) const {
#pragma unroll 1
    for (int pass = 0; pass < kKeys / kRowsPerPass; ++pass) {
      const int32_t key = first_key + pass * kRowsPerPass + Row();
      const bool wanted = tile_.keys.Contains(key);
      const int64_t offset = wanted ? Offset(cache, key) : 0;
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        const int32_t column = first_column + panel * kPanelColumns;
        const bool exists = wanted && column < head_dim;
        const uint32_t target = Target(to, pass, panel);
        if (cache.type == kType) {
          CopyChunk(target, static_cast<const uint16_t*>(cache.data) + offset + column, exists);
        } else {
          CopyHalfChunk(target, static_cast<const uint8_t*>(cache.data) + offset + column, exists);
        }
      }
    }
  }

  const AttentionParams& params_;
  const QueryTile<kQueryRows>& tile_;
};

}  // namespace kernelwire::cuda
