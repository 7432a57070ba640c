#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/common/attention/merge.h"
#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"
#include "kernels/common/tensor_ref.h"
#include "kernels/cpu/workers.h"

namespace kernelwire::cpu {

void CheckSequences(const SequenceCheck& check);

// How MathAttention cuts up its work, and so how much scratch a thread needs. Wide heads get small
// tiles, which keeps that near the size of a few of their rows.
struct AttentionTiling {
  // For at most `queries` on one KV head, and `keys`.
  static AttentionTiling For(int64_t queries, int64_t keys, int64_t head_dim, int64_t v_head_dim);

  int64_t scratch_elements() const {
    return queries * (head_dim + v_head_dim + keys) + keys * std::max(head_dim, v_head_dim);
  }

  int64_t queries = 0;  // Of a tile.
  int32_t keys = 0;     // Of a block.
  int64_t head_dim = 0;
  int64_t v_head_dim = 0;
};

// The plain formula, a block of keys at a time, in Real: float or double. Takes operands of any
// float type and strides. The elements of params.softmax that no key reaches are left as they are.
// `scratch` is Real [threads, tiling.scratch_elements()], and contiguous.
template <typename Real>
void MathAttention(const AttentionParams& params, const AttentionTiling& tiling,
                   const TensorRef& scratch, Workers& workers);

void MergeAttention(const MergeParams& params, Workers& workers);

}  // namespace kernelwire::cpu
