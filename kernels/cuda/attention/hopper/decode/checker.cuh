#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/arguments.cuh"
#include "kernels/cuda/attention/hopper/decode/sequence_work.cuh"

namespace kernelwire::cuda::hopper {

// Writes every `step`th row of o from `first` to `end`, which have no query. Called by a warp.
CUTE_DEVICE void ClearRows(const AttentionParams& params, int batch, int first, int end, int step) {
#pragma unroll 1
  for (int token = first; token < end; token += step) {
#pragma unroll 1
    for (int head = Lane() / 8; head < params.q_heads; head += kWarpSize / 8) {
      auto* to = static_cast<uint16_t*>(params.o.data) + params.o.Offset(batch, token, head);
#pragma unroll 1
      for (int column = Lane() % 8 * 8; column < params.v_head_dim; column += 64) {
        *reinterpret_cast<uint4*>(to + column) = {};
      }
      if (params.lse.present()) {
        static_cast<float*>(params.lse.data)[params.lse.Offset(batch, token, head)] = -INFINITY;
      }
    }
  }
}

// The workers clamp bad lengths and offsets, and read bad pages as zeros, so those only have to be
// reported. It also writes the rows that have no query.
CUTE_DEVICE void CheckSequences(const DecodeArguments& arguments, int warp, int warps) {
  const AttentionParams& params = arguments.params;
  const SequenceCheck& check = arguments.check;
  // Warps share a sequence if there are enough.
  const int sharers = max(warps / params.batch, 1);
  const int rank = warp % sharers;
  // If there are too few, a warp's lanes divide among several sequences.
  const int sequence_bits = min(32 - __clz((params.batch - 1) / warps), 5);
  const int lanes = kWarpSize >> sequence_bits;
  const int lane = Lane() & (lanes - 1);
  int first = warp / sharers << sequence_bits;
  if (first >= params.batch) return;

  const bool offsets_are_good = __all_sync(~0U, check.CheckOffsets(Lane(), kWarpSize));
#pragma unroll 1
  for (; first < params.batch; first += warps << sequence_bits) {
    const int batch = min(first + (Lane() >> (5 - sequence_bits)), params.batch - 1);
    const Sequence sequence =
        check.batch > 0 ? check.Describe(batch, offsets_are_good) : params.uniform;
    check.CheckPages(batch, sequence.kv_len, rank * lanes + lane, sharers * lanes);
    const bool clears = lane == 0 && sequence.q_len < sequence.q_rows && Decodes(params, sequence);
#pragma unroll 1
    for (uint32_t rest = __ballot_sync(~0U, clears); rest != 0; rest &= rest - 1) {
      const auto theirs = [&](int value) { return __shfl_sync(~0U, value, __ffs(rest) - 1); };
      ClearRows(params, theirs(batch), theirs(sequence.q_begin + sequence.q_len) + rank,
                theirs(sequence.q_begin + sequence.q_rows), sharers);
    }
  }
}

// The job of `warps` spare warps of the grid. They keep it from ending before the previous kernel.
CUTE_DEVICE void RunChecker(const DecodeArguments& arguments, int warp, int warps) {
  arguments.AwaitInputs();
  CheckSequences(arguments, warp, warps);
  AwaitEarlierKernels();
}

}  // namespace kernelwire::cuda::hopper
