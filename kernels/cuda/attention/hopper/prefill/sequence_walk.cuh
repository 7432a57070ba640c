#pragma once

// How the prefill kernel and the cache pass read a call's sequences. They do not wait for a check
// of the lengths, offsets and pages: they clamp bad numbers, and a spare block reports them.

#include <cstdint>

#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/attention/hopper/prefill/unchecked_sequences.h"
#include "kernels/cuda/warp_scan.cuh"

namespace kernelwire::cuda::hopper {

// Reports what is bad, and writes check.sequences for later kernels. Called by a whole block.
__device__ __forceinline__ void ReportBadSequences(const SequenceCheck& check) {
  const int thread = threadIdx.x;
  const int threads = blockDim.x;
  const bool offsets_are_good = __syncthreads_and(check.CheckOffsets(thread, threads)) != 0;
  const int sharers = max(threads / check.batch, 1);
#pragma unroll 1
  for (int batch = thread / sharers; batch < check.batch; batch += threads) {
    const Sequence sequence = check.Describe(batch, offsets_are_good);
    check.CheckPages(batch, sequence.kv_len, thread % sharers, sharers);
    if (thread % sharers == 0) check.sequences[batch] = sequence;
  }
}

// Finds the sequence of an item of work, where each sequence's items follow those of the one
// before. A whole warp runs it, with a sequence for each lane. The items that it asks for must not
// decrease, so it goes through the batch only once.
class SequenceWalk {
 public:
  struct Place {
    int32_t batch;  // Negative past the last item.
    int32_t index;  // Among the sequence's items.
  };

  // If `unchecked` is present, it stands in for params.sequences.
  __device__ __forceinline__ SequenceWalk(const AttentionParams& params,
                                          const UncheckedSequences& unchecked)
      : params_(params), unchecked_(unchecked) {}

  // One that Find has returned, or any if nothing is ragged.
  __device__ __forceinline__ Sequence At(int32_t batch) const {
    return unchecked_.present() ? Trim(batch, unchecked_.At(batch)) : params_.sequence(batch);
  }

  // count(sequence) gives its items.
  template <typename Count>
  __device__ __forceinline__ Place Find(int32_t item, Count count) {
    uint32_t later_lanes;
    while ((later_lanes = __ballot_sync(~0U, item < end_)) == 0) {
      first_batch_ += kWarpSize;
      if (first_batch_ >= params_.batch) return {-1, 0};
      const int32_t batch = min(first_batch_ + Lane(), params_.batch - 1);
      Sequence own;
      if (unchecked_.present()) {
        own = unchecked_.At(batch);
        overlaps_ |= __any_sync(~0U, (own.q_len | own.kv_len) < 0);
        own = Trim(batch, own);
      } else {
        own = params_.sequence(batch);
      }
      items_ = first_batch_ + Lane() < params_.batch ? count(own) : 0;
      end_ = __shfl_sync(~0U, end_, kWarpSize - 1) + SumUpToLane(items_);
    }
    const int lane = __ffs(later_lanes) - 1;
    return {first_batch_ + lane, item - __shfl_sync(~0U, end_ - items_, lane)};
  }

 private:
  // Sequences that overlap could be any amount of work, and fail their call anyway, so they count
  // as empty. The last one has the rest of o's rows.
  __device__ __forceinline__ Sequence Trim(int32_t batch, Sequence sequence) const {
    if (overlaps_ != 0) sequence = {.q_rows = params_.ragged_q ? 0 : params_.q_rows};
    if (batch + 1 == params_.batch) sequence.q_rows = params_.q_rows - sequence.q_begin;
    return sequence;
  }

  const AttentionParams& params_;
  const UncheckedSequences& unchecked_;
  int32_t first_batch_ = -kWarpSize;  // Lane 0's.
  int32_t items_ = 0;                 // Of this lane's sequence.
  int32_t end_ = 0;                   // The number after its last item.
  int overlaps_ = 0;
};

}  // namespace kernelwire::cuda::hopper
