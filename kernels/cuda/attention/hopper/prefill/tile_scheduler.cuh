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
    MaskRanges mask_ranges;
    // The tiles claimed and the blocks that have ended. The last block sets both back to 0.
    uint32_t* counters;
    uint32_t resident_blocks;
    int32_t lifetime;  // In blocks of keys.
  };

  CUTE_DEVICE TileScheduler(const Arguments& arguments, const AttentionParams& params)
      : arguments_(arguments), params_(params), lifetime_(Lifetime()) {}

  // A claim is a tile's number in lane 0. Nothing waits for the counter until it is redeemed.
  CUTE_DEVICE int32_t FirstClaim() const {
    return blockIdx.x < arguments_.resident_blocks ? blockIdx.x : Claim();
  }
  CUTE_DEVICE int32_t Claim() const {
    if (Lane() != 0 || lifetime_ <= 0) return INT_MAX;
    return atomicAdd(&arguments_.counters[0], 1) + arguments_.resident_blocks;
  }

  // Describes the claimed tile in shared memory. It does not exist if the block is to end.
  CUTE_DEVICE void Redeem(int32_t claim, Tile& described, WarpTile* warp_tiles) {
    Tile tile = Find(Uniform(claim));
    const WarpTile own = arguments_.schedule.WarpTileOf(tile, Lane() % TileSchedule::kWarps);
    if (arguments_.mask_ranges.ranges != nullptr && tile.exists()) {
      TileSchedule::Narrow(tile, UnmaskedKeys(tile, own));
    }
    if (tile.exists()) arguments_.schedule.Split(tile);
    if (blockIdx.x < gridDim.x - arguments_.resident_blocks) lifetime_ -= tile.blocks;
    if (Lane() < TileSchedule::kWarps) warp_tiles[Lane()] = own;
    if (Lane() == 0) described = tile;
    __syncwarp();
  }

  // Once for each block, after its last claim.
  CUTE_DEVICE void End() const {
    if (Lane() != 0) return;
    __threadfence();
    if (atomicInc(&arguments_.counters[1], gridDim.x - 1) == gridDim.x - 1) {
      arguments_.counters[0] = 0;
    }
  }

 private:
  CUTE_DEVICE int32_t Lifetime() const {
    const uint32_t resident = arguments_.resident_blocks;
    return 1 + arguments_.lifetime * min(blockIdx.x, resident) / resident;
  }

  CUTE_DEVICE Tile Find(int32_t index) {
    const TileSchedule& schedule = arguments_.schedule;
    if (TileSchedule::IsEven(params_)) {
      return index < schedule.MostTiles(params_) ? schedule.At(params_, index) : Tile{};
    }
    if (index == INT_MAX) return {};
    const auto [batch, in_sequence] = walk_.Find(index, params_.batch, [&](int32_t sequence) {
      return schedule.TilesOf(params_, params_.sequence(sequence));
    });
    return batch >= 0 ? schedule.At(params_, batch, in_sequence) : Tile{};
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
