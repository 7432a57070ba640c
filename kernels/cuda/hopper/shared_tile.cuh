#pragma once

#include <cuda.h>

#include <cstdint>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/hopper/tensor_map.h"

namespace kernelwire::cuda::hopper {

using CacheHint = cute::TMA::CacheHintSm90;

// Where a box of rows starts in a tensor map.
struct Coordinate {
  int32_t row;
  int32_t head = 0;
  int32_t outer = 0;
  int32_t byte = 0;
};

// A tile in shared memory with the 128-byte swizzle, as TMA writes it and wgmma reads it: panels
// 128 bytes wide, one after the other, in which the 16-byte units of row r are permuted by XOR with
// r % 8.
template <int kRowCount, int kRowByteCount>
struct alignas(1024) SharedTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kRowBytes = kRowByteCount;
  static constexpr int kBytes = kRows * kRowBytes;
  static constexpr int kPanels = kRowBytes / kPanelBytes;
  static constexpr int kPanelRowUnits = kPanelBytes / 16;
  static constexpr int kPanelUnits = kRows * kPanelRowUnits;

  // The 16 bytes that start `unit` units into a row.
  CUTE_DEVICE uint4& At(int row, int unit) {
    return units[unit / kPanelRowUnits][row][(unit ^ row) % kPanelRowUnits];
  }

  // Starts to copy one box of rows of `map` to `first_row` and on. `barrier` counts the bytes.
  template <CacheHint kCacheHint = CacheHint::EVICT_NORMAL>
  CUTE_DEVICE void Load(const CUtensorMap& map, Coordinate from, int first_row, uint64_t* barrier) {
    constexpr auto kHint = static_cast<uint64_t>(kCacheHint);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      cute::SM90_TMA_LOAD_4D::copy(&map, barrier, kHint, units[panel][first_row],
                                   from.byte + panel * kPanelBytes, from.row, from.head,
                                   from.outer);
    }
  }

  // Like Load, but into this tile, and counted by this barrier, in every block of a cluster.
  CUTE_DEVICE void Multicast(const CUtensorMap& map, Coordinate from, int first_row,
                             uint64_t* barrier, int cluster_blocks) {
    static_assert(kPanels == 1);
    constexpr auto kHint = static_cast<uint64_t>(CacheHint::EVICT_NORMAL);
    cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, barrier, (1 << cluster_blocks) - 1, kHint,
                                           units[0][first_row], from.byte, from.row, from.head,
                                           from.outer);
  }

  // Starts to copy the tile out, as one group for cute::tma_store_wait. Those who wrote it must
  // have called cute::tma_store_fence.
  CUTE_DEVICE void Store(const CUtensorMap& map, Coordinate to) const {
    static_assert(kPanels == 1);
    cute::SM90_TMA_STORE_4D::copy(&map, units, to.byte, to.row, to.head, to.outer);
    cute::tma_store_arrive();
  }

  // Prefetches into L2 what Load will read.
  CUTE_DEVICE static void Prefetch(const CUtensorMap& map, Coordinate from) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, from.byte + panel * kPanelBytes, from.row,
                                             from.head, from.outer);
    }
  }

  // Called by a whole warp. The tensor cores see the zeros after any barrier that follows.
  CUTE_DEVICE void ClearRows(int first_row, int end_row = kRows) {
#pragma unroll 1
    for (int unit = first_row * kPanelRowUnits + Lane(); unit < end_row * kPanelRowUnits;
         unit += 32) {
      for (auto& panel : units) panel[unit / kPanelRowUnits][unit % kPanelRowUnits] = {};
    }
    cute::tma_store_fence();
    __syncwarp();
  }

  uint4 units[kPanels][kRows][kPanelRowUnits];
};

}  // namespace kernelwire::cuda::hopper
