#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/config.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/widen_pair.cuh"

namespace kernelwire::cuda::hopper {

// Widens the first `rows` rows, and clears the others.
//
// Called by a whole warpgroup. The tensor cores see the result after any barrier that follows.
// Neighbouring threads take the same unit of neighbouring rows, which are in different banks.
template <DataType kFrom, DataType kTo, int kRows, int kColumns>
CUTE_DEVICE void WidenTile(SharedTile<kRows, kColumns>& from, int rows,
                           SharedTile<kRows, 2 * kColumns>& to) {
  constexpr int kUnitsAtOnce = kWarpgroupThreads / kRows;
  const int row = ThreadInWarpgroup() % kRows;
  const auto widen = [](uint32_t first, uint32_t second) {
    return uint4{WidenPair<kFrom, kTo, 0>(first), WidenPair<kFrom, kTo, 2>(first),
                 WidenPair<kFrom, kTo, 0>(second), WidenPair<kFrom, kTo, 2>(second)};
  };
#pragma unroll
  for (int first = 0; first < kColumns / 16; first += kUnitsAtOnce) {
    const int unit = first + ThreadInWarpgroup() / kRows;
    const uint4 codes = row < rows ? from.At(row, unit) : uint4{};
    to.At(row, 2 * unit) = widen(codes.x, codes.y);
    to.At(row, 2 * unit + 1) = widen(codes.z, codes.w);
  }
  cute::tma_store_fence();
}

// The warpgroup that takes each block of FP8 keys and values to the rings that wgmma reads.
template <typename Config>
CUTE_DEVICE void WidenBlocks(typename Config::Shared& shared) {
  typename Config::Ring::Cursor from_at;
  typename Config::ReadRing::Cursor to_at;
  shared.segments.ForEach([&](const Segment& segment) {
    const KeyBlocks key_blocks = segment.key_blocks;
#pragma unroll 1
    for (int block = 0; block < key_blocks.blocks; ++block, from_at.Advance(), to_at.Advance()) {
      const int rows = key_blocks.kv_len - key_blocks.first_key - block * Config::kBlockKeys;
#pragma unroll
      for (int ring = kKeys; ring <= kValues; ++ring) {
        auto at = from_at;
        auto& from = shared.rings[ring].Wait(at);
        uint64_t* full = shared.widened[ring].pipeline.Acquire(to_at);
        WidenTile<Config::kCacheType, Config::kType>(from, rows,
                                                     shared.widened[ring].tiles[to_at.stage]);
        __syncwarp();
        if (Lane() == 0) Barrier::arrive(full);
        shared.rings[ring].pipeline.Release(at);
      }
    }
  });
}

}  // namespace kernelwire::cuda::hopper
