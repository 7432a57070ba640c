#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/few_rows/config.cuh"
#include "kernels/cuda/attention/hopper/decode/sequence_work.cuh"

namespace kernelwire::cuda::hopper::few_rows {

// Cuts a KV head's blocks into a range for each of its warps. Only the last ones may be empty. The
// blocks that are left over go to the first, whose thread blocks start the earliest.
class Ranges {
 public:
  Ranges() = default;

  CUTE_DEVICE Ranges(const Arguments& arguments, int blocks) : blocks_(blocks) {
    // Two blocks for each warp take less time than a merge with a second thread block.
    size_ = blocks <= 2 * kWarps ? blocks / kWarps : arguments.head_warps.div(blocks);
    longer_ = blocks - size_ * (blocks <= 2 * kWarps ? kWarps : arguments.head_warps.divisor);
  }

  CUTE_DEVICE int blocks() const { return blocks_; }
  CUTE_DEVICE int Begin(int warp) const { return min(warp * size_ + min(warp, longer_), blocks_); }

 private:
  int blocks_;
  int size_;
  int longer_;  // So many warps have one block more.
};

// Split-KV for warps. The blocks of all a KV head's tiles lie end to end, and each warp takes an
// equal range of them. It works out its own segments, with a lane for each of 32 sequences.
class Schedule {
 public:
  // Called by the whole thread block. `totals` is shared memory with a word for each warp.
  CUTE_DEVICE Schedule(const Arguments& arguments, WarpId id, int32_t* totals)
      : arguments_(arguments), id_(id) {
    // If there are many sequences, each warp adds up a share of them.
    const int batch = arguments.check.batch;
    const bool is_shared = batch > kWarpSize;
    const int share = CeilDiv<uint32_t>(batch, kThreads) * kWarpSize;
    const int first = is_shared ? id.warp * share : 0;
    int total = 0;
    bool in_order = true;
    int i = 0;
#pragma unroll 1
    do {
      Measure(first + i);
      total += mine_.passes * mine_.blocks;
      in_order &= mine_.is_in_order();
    } while ((i += kWarpSize) < share);
    if (!in_order) total = -1;
    if (is_shared) {
      total = __any_sync(~0U, total < 0) ? -1 : __reduce_add_sync(~0U, total);
      totals[id.warp] = total;
      __syncthreads();
      total = Lane() < kWarps ? totals[Lane()] : 0;
    }
    my_end_ = SumUpToLane(total);
    const int blocks = __shfl_sync(~0U, my_end_, kWarpSize - 1);
    ranges_ = {arguments, __any_sync(~0U, total < 0) ? 0 : blocks};
    position_ = ranges_.Begin(id.split * kWarps + id.warp);
    end_ = ranges_.Begin(id.split * kWarps + id.warp + 1);
    if (is_shared) {
      // As if the sequences before the share that this warp begins in had just been passed.
      const int shares = __popc(__ballot_sync(~0U, my_end_ <= position_));
      first_ = shares * share - kWarpSize;
      my_end_ = __shfl_sync(~0U, my_end_ - total, shares);
    }
  }

  CUTE_DEVICE bool thread_block_has_work() const {
    return ranges_.Begin(id_.split * kWarps) < ranges_.blocks();
  }
  CUTE_DEVICE bool has_next() const { return position_ < end_; }

  // Writes the warp's next segment to shared memory, without its rows. `opens` is whether it is the
  // thread block's first.
  CUTE_DEVICE KeyBlocks Next(bool opens, WarpSegment& segment) {
    uint32_t lanes;
#pragma unroll 1
    while ((lanes = __ballot_sync(~0U, my_end_ > position_)) == 0) [[unlikely]] {
      first_ += kWarpSize;
      Measure(first_);
      my_end_ = __shfl_sync(~0U, my_end_, kWarpSize - 1) + SumUpToLane(mine_.passes * mine_.blocks);
    }
    const int lane = __ffs(lanes) - 1;
    const auto theirs = [&](int value) { return __shfl_sync(~0U, value, lane); };
    const uint32_t tile_blocks = theirs(mine_.blocks);
    uint32_t block = position_ - theirs(my_end_ - mine_.passes * mine_.blocks);
    int first_row = 0;
    if (block >= tile_blocks) [[unlikely]] {
      first_row = block / tile_blocks * arguments_.tile_rows;
      block %= tile_blocks;
    }
    const KeyBlocks key_blocks{
        .batch = first_ + lane,
        .kv_head = id_.kv_head,
        .first_key = theirs(mine_.keys.begin) + static_cast<int>(block << arguments_.key_bits),
        .blocks = min(static_cast<int>(tile_blocks - block), end_ - position_)};
    if (Lane() == lane) {
      const int rows = mine_.sequence.q_len * arguments_.group.divisor - first_row;
      static_cast<Segment&>(segment) = {mine_.sequence, key_blocks, mine_.keys.end, first_row,
                                        min(rows, arguments_.tile_rows)};
      segment.tile_begin = position_ - block;
      segment.tile_end = segment.tile_begin + tile_blocks;
      segment.continues = block > 0;
      segment.leads = block == 0 || opens;
    }
    __syncwarp();
    position_ += key_blocks.blocks;
    return key_blocks;
  }

  // Finds the other splits that have parts of a leading segment's tile.
  CUTE_DEVICE void FindSplits(WarpSegment& segment) const {
    segment.goes_on = segment.tile_end > ranges_.Begin((id_.split + 1) * kWarps);
    int first_split = id_.split;
#pragma unroll 1
    for (bool continues = segment.continues; __all_sync(~0U, continues);) {
      const int split = first_split - Lane();
      continues = split > 0 && ranges_.Begin(split * kWarps) > segment.tile_begin;
      first_split -= __popc(__ballot_sync(~0U, continues));
    }
    segment.first_split = first_split;
  }

 private:
  // Gives the lanes the sequences from `first` on.
  CUTE_DEVICE void Measure(int first) {
    const SequenceCheck& check = arguments_.check;
    const int batch = first + Lane();
    mine_ = SequenceWork::Of(arguments_, arguments_.sequences.At(min(batch, check.batch - 1)));
    if (batch >= check.batch) mine_.passes = 0;
  }

  const Arguments& arguments_;
  const WarpId id_;
  Ranges ranges_;
  int position_;
  int end_;

  int first_ = 0;  // The sequence of lane 0.
  SequenceWork mine_;
  int my_end_;
};

}  // namespace kernelwire::cuda::hopper::few_rows
