#pragma once

// Checks that the ops over batches of sequences share.

#include <cstdint>
#include <optional>
#include <string_view>

#include "graph/ops/node_context.h"

namespace kernelwire {

// Kernels add and subtract lengths, positions and windows in 32 bits.
inline constexpr int64_t kMaxSequenceLength = (int64_t{1} << 29) - 1;

struct SequenceDims {
  Dim batch;
  Dim length;  // No sequence is longer.
};

// Of `arg`: [batch, length, heads, head_dim], or ragged [tokens, heads, head_dim].
std::optional<SequenceDims> SequencesOf(NodeContext& node, const Arg& arg);
// Of a `pool` [pages, page_size, heads, head_dim] that `table` maps.
std::optional<SequenceDims> PagedSequencesOf(NodeContext& node, const Arg& pool, const Arg& table);

// An int32 or int64 for each sequence, or one for all.
void ExpectPerSequence(const NodeContext& node, const Arg& arg, const Dim& batch);
// For an operand whose sequences the op would not keep apart.
bool ExpectNotRagged(const NodeContext& node, const Arg& arg);
// Both are dense, or both are ragged with one batch size. Kernels check that the offsets agree.
void ExpectSameSequences(NodeContext& node, const Arg& first, const Arg& second);
// Gives `to`, unless it has offsets of its own, the sequences of `from`, if a whole multiplier
// finds the same rows in it.
void InheritSequences(const Arg& from, const Arg& to);

}  // namespace kernelwire
