#pragma once

#include "kernels/attention.h"
#include "kernels/attention_merge.h"
#include "kernels/attention_sequences.h"
#include "kernels/cpu/workers.h"

namespace kernelwire::cpu {

void CheckSequences(const SequenceCheck& check);

// The plain formula, a block of keys at a time, in Real: float or double. Takes operands of any
// float type and strides. The elements of params.softmax that no key reaches are left as they are.
template <typename Real>
void MathAttention(const AttentionParams& params, Workers& workers);

void MergeAttention(const MergeParams& params, Workers& workers);

}  // namespace kernelwire::cpu
