#pragma once

#include <climits>
#include <cstdint>

#include "kernels/cuda/attention/hopper/prefill/mask_pass.h"
#include "kernels/cuda/attention/hopper/prefill/sequence_walk.cuh"
#include "kernels/cuda/attention/hopper/schedule.h"
#include "kernels/cuda/hopper/pipeline.cuh"

namespace kernelwire::cuda::hopper {

// Hands a thread block its tiles, in the order of a Schedule. A whole warp runs it.
//
// The blocks that fit the GPU at once start on the tile of their own number, and every other tile
// is claimed from an atomic counter.
//
// A stream of higher priority gets an SM only when a block ends. So a long launch has spare blocks,
// and as many of its first blocks retire after a while. Their lifetimes are staggered, which frees
// some SM every few microseconds.
template <typename TileSchedule>
class TileScheduler {
 public:
  struct Arguments {
    TileSchedule schedule;
    UncheckedSequences unchecked;
    MaskRanges mask_ranges;
    // The tiles claimed and the blocks that have ended. The last block sets both back to 0.
    uint32_t* counters;
    uint32_t first_block;  // Those before it take no tiles.
    uint32_t resident_blocks;
    uint32_t spare_blocks;
    int32_t lifetime;  // In blocks of keys.
  };

  CUTE_DEVICE TileScheduler(const Arguments& arguments, const AttentionParams& params)
      : arguments_(arguments),
        params_(params),
        lifetime_(Lifetime()),
        walk_(params, arguments.unchecked) {}

  // A claim is in lane 0, and counts the tiles after the resident blocks' first ones.
  CUTE_DEVICE int32_t FirstClaim() const {
    return Block() < arguments_.resident_blocks ? Block() - arguments_.resident_blocks : Claim();
  }
  // Nothing waits for the counter until the claim is redeemed. With atomicAdd, the assembler would
  // share the result among the lanes at once.
  CUTE_DEVICE int32_t Claim() const {
    if (Lane() != 0 || lifetime_ <= 0) return INT_MAX - arguments_.resident_blocks;
    return atomicInc(&arguments_.counters[0], INT_MAX);
  }

  // Describes the claimed tile in shared memory. It does not exist if the block is to end.
  CUTE_DEVICE void Redeem(int32_t claim, Tile& described, WarpTile* warp_tiles) {
    Tile tile = Find(Uniform(claim) + arguments_.resident_blocks);
    const WarpTile own = arguments_.schedule.WarpTileOf(tile, Lane() % TileSchedule::kWarps);
    if (arguments_.mask_ranges.ranges != nullptr && tile.exists()) {
      TileSchedule::Narrow(tile, UnmaskedKeys(tile, own));
    }
    if (tile.exists()) arguments_.schedule.Split(tile);
    if (Block() < arguments_.spare_blocks) lifetime_ -= tile.blocks;
    if (Lane() < TileSchedule::kWarps) warp_tiles[Lane()] = own;
    if (Lane() == 0) described = tile;
    __syncwarp();
  }

  // Once for each block, after its last claim.
  CUTE_DEVICE void End() const {
    if (Lane() != 0) return;
    __threadfence();
    const uint32_t last = arguments_.resident_blocks + arguments_.spare_blocks - 1;
    if (atomicInc(&arguments_.counters[1], last) == last) arguments_.counters[0] = 0;
  }

 private:
  CUTE_DEVICE uint32_t Block() const { return blockIdx.x - arguments_.first_block; }

  CUTE_DEVICE int32_t Lifetime() const {
    const uint32_t resident = arguments_.resident_blocks;
    return 1 + arguments_.lifetime * min(Block(), resident) / resident;
  }

  CUTE_DEVICE Tile Find(int32_t index) {
    const TileSchedule& schedule = arguments_.schedule;
    Tile tile;
    // Only the walk notices ragged keys that overlap.
    if (TileSchedule::IsEven(params_) && !arguments_.unchecked.has_ragged_keys()) {
      if (index >= schedule.MostTiles(params_)) return {};
      tile = schedule.At(params_, index);
      tile.sequence = walk_.At(tile.batch);
    } else {
      if (index == INT_MAX) return {};
      const auto [batch, in_sequence] =
          walk_.Find(index, [&](const Sequence& of) { return schedule.TilesOf(params_, of); });
      if (batch < 0) return {};
      const Sequence sequence = walk_.At(batch);
      tile = schedule.At(params_, batch, sequence, in_sequence);
      tile.sequence = sequence;
    }
    schedule.Fill(params_, tile.sequence, tile);
    return tile;
  }

  CUTE_DEVICE KeyRange UnmaskedKeys(const Tile& tile, WarpTile own) const {
    KeyRange keys{.begin = INT_MAX};
    if (own.first_row >= 0 && own.first_row < tile.sequence.q_len) {
      keys = arguments_.mask_ranges.Of(tile.batch, own);
    }
    return {__reduce_min_sync(~0U, keys.begin), __reduce_max_sync(~0U, keys.end)};
  }

  const Arguments& arguments_;
  const AttentionParams& params_;
  int32_t lifetime_;
  SequenceWalk walk_;
};

}  // namespace kernelwire::cuda::hopper
