#pragma once

#include <cstdint>

#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda::hopper {

// Finds the sequence of an item of work, where each sequence's items follow those of the one
// before. A whole warp runs it, with a sequence for each lane. The items that it asks for must not
// decrease, so it goes through the batch only once.
class SequenceWalk {
 public:
  struct Place {
    int32_t batch;  // Negative past the last item.
    int32_t index;  // Among the sequence's items.
  };

  // count(batch) gives the items of a sequence.
  template <typename Count>
  __device__ __forceinline__ Place Find(int32_t item, int32_t sequences, Count count) {
    uint32_t later_lanes;
    while ((later_lanes = __ballot_sync(~0U, item < end_)) == 0) {
      first_sequence_ += kWarpSize;
      if (first_sequence_ >= sequences) return {-1, 0};
      items_ = first_sequence_ + Lane() < sequences ? count(first_sequence_ + Lane()) : 0;
      end_ = __shfl_sync(~0U, end_, kWarpSize - 1) + SumUpToLane(items_);
    }
    const int lane = __ffs(later_lanes) - 1;
    return {first_sequence_ + lane, item - __shfl_sync(~0U, end_ - items_, lane)};
  }

 private:
  __device__ __forceinline__ static int32_t SumUpToLane(int32_t sum) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int32_t lower = __shfl_up_sync(~0U, sum, distance);
      if (Lane() >= distance) sum += lower;
    }
    return sum;
  }

  int32_t first_sequence_ = -kWarpSize;  // Lane 0's.
  int32_t items_ = 0;                    // Of this lane's sequence.
  int32_t end_ = 0;                      // The number after its last item.
};

}  // namespace kernelwire::cuda::hopper
