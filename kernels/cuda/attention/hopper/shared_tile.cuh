#pragma once

#include <cuda.h>

#include <cstdint>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/cuda/attention/hopper/tensor_map.h"

namespace kernelwire::cuda::hopper {

// Where a run of rows starts in a tensor map.
struct RowCoordinate {
  int32_t row;
  int32_t head;
  int32_t outer;
};

// Rows of 16-bit elements in shared memory, as TMA writes them and wgmma reads them: panels of 64
// columns, one after the other, in which the 16-byte units of row r are permuted by XOR with r % 8.
template <int kRowCount, int kColumnCount>
struct alignas(1024) SharedTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kUnitsPerRow = 8;
  static constexpr int kPanelUnits = kRows * kUnitsPerRow;
  static constexpr int kBytes = kRows * kColumns * 2;

  // Starts to copy one box of rows of `map` to `first_row` and on. `barrier` counts the bytes.
  CUTE_DEVICE void Load(const CUtensorMap& map, RowCoordinate from, int first_row,
                        uint64_t* barrier) {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      cute::SM90_TMA_LOAD_4D::copy(&map, barrier, kHint, units[panel][first_row],
                                   panel * kPanelColumns, from.row, from.head, from.outer);
    }
  }

  // Asks L2 for what Load will read.
  CUTE_DEVICE static void Prefetch(const CUtensorMap& map, RowCoordinate from) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, panel * kPanelColumns, from.row, from.head,
                                             from.outer);
    }
  }

  // Called by a whole warp. The tensor cores see the zeros after any barrier that follows.
  CUTE_DEVICE void ClearRowsFrom(int first_row, int lane) {
    for (int panel = 0; panel < kPanels; ++panel) {
      for (int unit = first_row * kUnitsPerRow + lane; unit < kPanelUnits; unit += 32) {
        units[panel][unit / kUnitsPerRow][unit % kUnitsPerRow] = {};
      }
    }
    cute::tma_store_fence();
    __syncwarp();
  }

  uint4 units[kPanels][kRows][kUnitsPerRow];
};

}  // namespace kernelwire::cuda::hopper
