#pragma once

#include "kernels/common/attention/rules.h"
#include "kernels/cuda/attention/hopper/decode/arguments.cuh"
#include "kernels/cuda/warp_scan.cuh"

namespace kernelwire::cuda::hopper {

// Whether a sequence is the decode kernel's, and not the prefill kernel's.
CUTE_DEVICE bool Decodes(const AttentionParams& params, const Sequence& sequence) {
  return params.least_queries == 0 || sequence.q_len < params.least_queries;
}

// The work of one sequence: its visible blocks of keys, once for each pass over some of its rows.
struct SequenceWork {
  CUTE_DEVICE static SequenceWork Of(const DecodeArguments& arguments, int batch) {
    return batch < arguments.check.batch ? Of(arguments, arguments.check.Clamped(batch))
                                         : SequenceWork{};
  }

  // Queries that see no key still have a block, all masked, so that their output gets written.
  CUTE_DEVICE static SequenceWork Of(const DecodeArguments& arguments, const Sequence& sequence) {
    const AttentionParams& params = arguments.params;
    KeyRange keys = VisibleKeys(params, sequence, 0, sequence.q_len - 1);
    keys.begin &= arguments.key_mask;
    const int blocks = (keys.end - keys.begin + arguments.block_keys() - 1) >> arguments.key_bits;
    const int rows = Decodes(params, sequence) ? sequence.q_len * arguments.group.divisor : 0;
    return {sequence, keys, max(blocks, 1),
            arguments.pass_rows.div(rows + arguments.pass_rows.divisor - 1)};
  }

  // Sequences that overlap could be any amount of work, and fail their call anyway.
  CUTE_DEVICE bool is_in_order() const { return (sequence.q_len | sequence.kv_len) >= 0; }

  Sequence sequence;
  KeyRange keys;
  int blocks = 0;
  int passes = 0;
};

}  // namespace kernelwire::cuda::hopper
