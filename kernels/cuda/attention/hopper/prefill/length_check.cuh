#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/hopper/pipeline.cuh"

namespace kernelwire::cuda::hopper {

// Writes check.sequences for a call without pages, in less time than a launch of its own would
// take. All threads of every block call it, and all blocks write the same. They only clamp bad
// numbers, which the last block then reports. `staged` is shared memory that TMA has yet to fill.
CUTE_DEVICE void DescribeSequences(const SequenceCheck& check, Sequence* staged) {
  const int index = threadIdx.x;
  Sequence sequence;
  if (index < check.batch) sequence = check.Clamped(index);
  // Sequences that overlap could be any amount of work, and fail their call anyway.
  if (__syncthreads_or((sequence.q_len | sequence.kv_len) < 0)) sequence = {};
  if (index + 1 == check.batch) sequence.q_rows = check.q_rows - sequence.q_begin;
  if (index < check.batch) staged[index] = sequence;
  __syncthreads();
  // L2 takes the blocks' stores to a line one at a time, so each has to fill whole lines.
#pragma unroll 1
  for (int unit = index; unit < check.batch * sizeof(Sequence) / sizeof(uint2);
       unit += blockDim.x) {
    reinterpret_cast<uint2*>(check.sequences)[unit] = reinterpret_cast<uint2*>(staged)[unit];
  }
  cute::tma_store_fence();
  __syncthreads();

  if (blockIdx.x + 1 < gridDim.x) return;
  const bool offsets_are_good = __syncthreads_and(check.CheckOffsets(index, blockDim.x)) != 0;
  if (index < check.batch) check.Describe(index, offsets_are_good);
}

}  // namespace kernelwire::cuda::hopper
