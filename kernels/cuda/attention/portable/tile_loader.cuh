#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/common/half_pair.h"
#include "kernels/cuda/attention/portable/query_tile.cuh"
#include "kernels/cuda/attention/portable/shared_tile.cuh"

namespace kernelwire::cuda {

// Ends a group of this thread's copies. The group may be empty.
__device__ __forceinline__ void CommitCopies() { asm volatile("cp.async.commit_group;"); }

// As __byte_perm, but a selector with its top bit set gives its byte's sign in all 8 bits.
__device__ __forceinline__ uint32_t PermuteWithSigns(uint32_t bytes, uint32_t selectors) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(bytes) : "r"(selectors));
  return bytes;
}

// Pair 0 or 1 of four FP8 numbers, in a 16-bit type. sm_80 has no instruction for it.
template <DataType kFrom, DataType kTo>
__device__ __forceinline__ uint32_t WidenFp8Pair(uint32_t codes, int index) {
  constexpr bool kToFloat16 = kTo == DataType::kFloat16;
  if constexpr (kFrom == DataType::kFp8E5M2) {
    const uint32_t pair = __byte_perm(codes, 0, 0x1404 + 0x2020 * index);  // As float16.
    if constexpr (kToFloat16) return pair;
    float low = 0;
    float high = 0;
    DecodePair<DataType::kFloat16>(pair, low, high);
    return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
  } else {
    // The bits move to the sign, the bottom of the exponent and the top of the mantissa. A power of
    // two, 2^8 or 2^120, then corrects the exponent's bias. Only NaN's seven ones carry out.
    const uint32_t next = 0x2222 * index;
    const uint32_t nans = PermuteWithSigns((codes & 0x7F7F7F7F) + 0x01010101, 0x9988 + next);
    const uint32_t moved = PermuteWithSigns(codes, 0x9180 + next) << (kToFloat16 ? 7 : 4);
    uint32_t pair = (moved & (kToFloat16 ? 0xBF80BF80 : 0x87F087F0)) | nans;
    if constexpr (kToFloat16) {
      asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5C005C00));
    } else {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7B807B80), "r"(0x80008000));
    }
    return pair;
  }
}

// Copies rows of q, k and v into SharedTiles of kType, with all kThreads of the block. Whatever
// lies outside the tile's rows, its keys or the head_dim is never read, and becomes zero.
template <DataType kType, int kThreads, int kQueryRows>
class TileLoader {
 public:
  __device__ __forceinline__ TileLoader(const TileArguments& arguments,
                                        const QueryTile<kQueryRows>& tile)
      : params_(arguments.params), page_size_(arguments.page_size), tile_(tile) {}

  __device__ __forceinline__ void LoadQueries(SharedTile<kQueryRows> to, int panels) const {
    const auto* q = static_cast<const Element*>(params_.q.data);
#pragma unroll
    for (int pass = 0; pass < kQueryRows / kRowsPerPass; ++pass) {
      const QueryRow row = tile_.Row(pass * kRowsPerPass + Row());
      const bool exists = row.query < tile_.sequence.q_len;
      const Element* from = q + (exists ? tile_.RowOffset(params_.q, row) : 0);
      for (int panel = 0; panel < panels; ++panel) {
        const int column = Column() + panel * kPanelColumns<kType>;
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
    if (IsFp8(cache) || !AreAdjacent(first_key, kKeys)) {
      return LoadScattered<kPanels>(to, cache, head_dim, first_key, column);
    }
    const auto* from = static_cast<const Element*>(cache.data) + Offset(cache, first_key) +
                       Row() * cache.row_stride + column;
#pragma unroll
    for (int pass = 0; pass < kKeys / kRowsPerPass; ++pass) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        CopyChunk(Target(to, pass, panel), from + panel * kPanelColumns<kType>,
                  column + panel * kPanelColumns<kType> < head_dim);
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
    if constexpr (IsHalf(kType)) {
      constexpr int kChunks = kPanels * kKeys / kRowsPerPass;
      if (cache.type == DataType::kFp8E4M3) Widen<DataType::kFp8E4M3, kChunks>(Target(tile, 0, 0));
      if (cache.type == DataType::kFp8E5M2) Widen<DataType::kFp8E5M2, kChunks>(Target(tile, 0, 0));
    }
    __syncthreads();
  }

 private:
  using Element = std::conditional_t<IsHalf(kType), uint16_t, float>;
  static constexpr int kRowsPerPass = kThreads / kChunksPerPanelRow;

  __device__ __forceinline__ static bool IsFp8(const AttentionTensor& cache) {
    return IsHalf(kType) && cache.type != kType;
  }

  // This thread's chunk in the first pass over the first panel.
  __device__ __forceinline__ static int Row() {
    return static_cast<int>(threadIdx.x / kChunksPerPanelRow);
  }
  __device__ __forceinline__ static int Chunk() {
    return static_cast<int>(threadIdx.x % kChunksPerPanelRow);
  }
  __device__ __forceinline__ static int Column() { return Chunk() * kChunkColumns<kType>; }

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

  // This thread's chunks of a tile. Panels follow each other, so passes run on through them. It is
  // out of line, or the main loop would spill registers.
  template <DataType kFrom, int kChunks>
  __device__ __noinline__ static void Widen(uint32_t chunk) {
    constexpr int kPassBytes = kThreads * kChunkBytes;
#pragma unroll 1
    for (int i = 0; i < kChunks; i += 2, chunk += 2 * kPassBytes) {
      uint32_t codes[2][2];
#pragma unroll
      for (int pass = 0; pass < 2; ++pass) {
        asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                     : "=r"(codes[pass][0]), "=r"(codes[pass][1])
                     : "r"(chunk + pass * kPassBytes));
      }
#pragma unroll
      for (int pass = 0; pass < 2; ++pass) {
        const auto pair = [&](int p) {
          return WidenFp8Pair<kFrom, kType>(codes[pass][p / 2], p % 2);
        };
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(chunk + pass * kPassBytes),
                     "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3)));
      }
    }
  }

  // As KeyOffset, without a division.
  __device__ __forceinline__ int64_t Offset(const AttentionTensor& cache, uint32_t key) const {
    if (params_.page_table == nullptr) {
      return cache.Offset(tile_.batch, tile_.sequence.kv_begin + key, tile_.kv_head);
    }
    const uint32_t slot = page_size_.Take(key);
    const int32_t page = params_.page_table[int64_t{tile_.batch} * params_.max_pages + key];
    return cache.Offset(page, slot, tile_.kv_head);
  }

  // Whether all these keys are wanted, and one row stride apart.
  __device__ __forceinline__ bool AreAdjacent(int32_t first_key, int count) const {
    if (first_key < tile_.keys.begin || first_key + count > tile_.keys.end) return false;
    uint32_t key = first_key;
    return params_.page_table == nullptr || page_size_.Take(key) + count <= params_.kv_rows;
  }

  // For edges, small pages and FP8. Each lane looks up one of its warp's rows, so that there is one
  // wait for the page table. The loop stays rolled, to keep the main loop small.
  template <int kPanels, int kKeys>
  __device__ __forceinline__ void LoadScattered(SharedTile<kKeys> to, const AttentionTensor& cache,
                                                int32_t head_dim, int32_t first_key,
                                                int32_t first_column) const {
    constexpr int kPasses = kKeys / kRowsPerPass;
    static_assert(kPasses <= kChunksPerPanelRow);
    const int32_t key = first_key + Chunk() % kPasses * kRowsPerPass + Row();
    const int64_t located = tile_.keys.Contains(key) ? Offset(cache, key) : 0;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const int64_t offset = __shfl_sync(~0U, located, pass, kChunksPerPanelRow);
      const bool wanted = tile_.keys.Contains(first_key + pass * kRowsPerPass + Row());
      const int32_t columns = wanted ? head_dim - first_column : 0;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int column = panel * kPanelColumns<kType>;
        const int64_t index = offset + first_column + column;
        const uint32_t target = Target(to, pass, panel);
        if (IsFp8(cache)) {
          CopyHalfChunk(target, static_cast<const uint8_t*>(cache.data) + index, column < columns);
        } else {
          CopyChunk(target, static_cast<const Element*>(cache.data) + index, column < columns);
        }
      }
    }
  }

  const AttentionParams& params_;
  const Extent& page_size_;
  const QueryTile<kQueryRows>& tile_;
};

}  // namespace kernelwire::cuda
