#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/prefill/config.cuh"
#include "kernels/cuda/hopper/widen_pair.cuh"

namespace kernelwire::cuda::hopper {

// The warpgroup that turns the blocks of an FP8 cache into 16-bit ones, between the producer and
// the consumers.
template <typename Config>
class Widener {
 public:
  CUTE_DEVICE Widener(const AttentionParams& params, Config::Shared& shared)
      : params_(params), shared_(shared) {}

  // It keeps the consumers' order, in which a block's values follow the next block's keys.
  CUTE_DEVICE void Run() {
    uint32_t blocks = 0;
    const auto widen_values = [&](int rows) {
      WidenBlock(shared_.fp8_v, blocks - 1, rows, shared_.v);
    };
    int waiting_rows = -1;
    Config::FollowTiles(shared_, [&](const Tile& tile, const WarpTile*) {
#pragma unroll 1
      for (int block = 0; block < tile.blocks; ++block, ++blocks) {
        const int rows = max(tile.sequence.kv_len - tile.first_key - block * kBlockKeys, 0);
        WidenBlock(shared_.fp8_k, blocks, kBlockKeys, shared_.k);
        if (waiting_rows >= 0) widen_values(waiting_rows);
        waiting_rows = rows;
      }
    });
    if (waiting_rows >= 0) widen_values(waiting_rows);
  }

 private:
  static constexpr int kBlockKeys = Config::kBlockKeys;

  template <typename From, typename To>
  CUTE_DEVICE void WidenBlock(From& from, uint32_t number, int rows, To& to) const {
    auto from_at = CursorAt(from.pipeline, number);
    const auto to_at = CursorAt(to.pipeline, number);
    auto& codes = from.Wait(from_at);
    uint64_t* full = to.pipeline.Acquire(to_at);
    if (params_.v.type == DataType::kFp8E4M3) {
      WidenRows<DataType::kFp8E4M3>(codes, rows, to.tiles[to_at.stage]);
    } else {
      WidenRows<DataType::kFp8E5M2>(codes, rows, to.tiles[to_at.stage]);
    }
    cute::tma_store_fence();
    __syncwarp();
    if (Lane() == 0) Barrier::arrive(full);
    from.pipeline.Release(from_at);
  }

  // Widens the first `rows` rows, and clears the others, which may hold NaN. Eight neighbouring
  // threads take the same unit of eight rows, which are in different banks.
  template <DataType kFrom, typename From, typename To>
  CUTE_DEVICE static void WidenRows(From& from, int rows, To& to) {
    constexpr DataType kTo = Config::kValueType;
    constexpr int kRowUnits = To::kRowBytes / 2 / sizeof(uint4);
    constexpr int kRowsAtOnce = kWarpgroupThreads / kRowUnits;
    static_assert(kRowsAtOnce % 8 == 0 && kBlockKeys % kRowsAtOnce == 0);
    const int first_row = ThreadInWarpgroup() % 8 + ThreadInWarpgroup() / 8 / kRowUnits * 8;
    const int unit = ThreadInWarpgroup() / 8 % kRowUnits;
    const uint4* codes = &from.At(first_row, unit);
    uint4* const halves[2] = {&to.At(first_row, 2 * unit), &to.At(first_row, 2 * unit + 1)};
    const auto widen = [](uint32_t first, uint32_t second) {
      return uint4{WidenPair<kFrom, kTo, 0>(first), WidenPair<kFrom, kTo, 2>(first),
                   WidenPair<kFrom, kTo, 0>(second), WidenPair<kFrom, kTo, 2>(second)};
    };
    // Rows that are a multiple of 8 apart have the same swizzle.
    const auto load = [&](int row) {
      return row < kBlockKeys && first_row + row < rows ? codes[row * From::kPanelRowUnits]
                                                        : uint4{};
    };
    uint4 next = load(0);
#pragma unroll
    for (int row = 0; row < kBlockKeys; row += kRowsAtOnce) {
      const uint4 narrow = next;
      next = load(row + kRowsAtOnce);
      halves[0][row * To::kPanelRowUnits] = widen(narrow.x, narrow.y);
      halves[1][row * To::kPanelRowUnits] = widen(narrow.z, narrow.w);
    }
  }

  const AttentionParams& params_;
  Config::Shared& shared_;
};

}  // namespace kernelwire::cuda::hopper
