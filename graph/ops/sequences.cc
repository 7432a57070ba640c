#include "graph/ops/sequences.h"

namespace kernelwire {
namespace {

Dim RaggedBatch(const NodeContext& node, const Arg& arg) {
  return node.tensor(arg->ragged->offsets).dims[0] - 1;
}

std::optional<SequenceDims> Bounded(NodeContext& node, const Arg& arg, SequenceDims dims) {
  const std::string field = arg.operand->path();
  if (!node.ExpectAtMost(field, "batch", dims.batch, kMaxSequenceLength) ||
      !node.ExpectAtMost(field, "length", dims.length, kMaxSequenceLength)) {
    return std::nullopt;
  }
  return dims;
}

}  // namespace

std::optional<SequenceDims> SequencesOf(NodeContext& node, const Arg& arg) {
  if (!arg->ragged) {
    if (!node.ExpectRank(arg, 4, "[batch, length, heads, head_dim]")) return std::nullopt;
    return Bounded(node, arg, {arg.dim(0), arg.dim(1)});
  }
  if (!node.ExpectRank(arg, 3, "[tokens, heads, head_dim], as it is ragged")) return std::nullopt;
  if (arg->strides[0].constant().value_or(0) == 0) {
    node.FailDims(arg, "a first stride that is fixed and not 0, as it is ragged");
    return std::nullopt;
  }
  const Dim batch = RaggedBatch(node, arg);
  if (!node.ExpectAtLeast(arg.operand->path(), "batch", batch, 0)) return std::nullopt;
  return Bounded(node, arg, {batch, arg.dim(0)});
}

std::optional<SequenceDims> PagedSequencesOf(NodeContext& node, const Arg& pool, const Arg& table) {
  node.ExpectType(table, DataType::kInt32);
  const bool has_table = node.ExpectRank(table, 2, "[batch, max_pages]");
  if (!ExpectNotRagged(node, pool) ||
      !node.ExpectRank(pool, 4, "[pages, page_size, heads, head_dim]") || !has_table ||
      !node.ExpectAtMost(pool.operand->path(), "page count", pool.dim(0), INT32_MAX) ||
      !node.ExpectAtLeast(pool.operand->path(), "page size", pool.dim(1), 1)) {
    return std::nullopt;
  }
  return Bounded(node, table, {table.dim(0), table.dim(1) * pool.dim(1)});
}

void ExpectPerSequence(const NodeContext& node, const Arg& arg, const Dim& batch) {
  node.ExpectIndexType(arg);
  node.ExpectOneOr(arg, {batch});
}

bool ExpectNotRagged(const NodeContext& node, const Arg& arg) {
  return !arg || !arg->ragged ||
         node.Fail(Reason::kInvalidValue, arg.operand->path(),
                   absl::StrCat(node.Label(arg), " is ragged, but this op would not keep its ",
                                "sequences apart; expected no ragged_offset_uid"));
}

void ExpectSameSequences(NodeContext& node, const Arg& first, const Arg& second) {
  if (first->ragged.has_value() != second->ragged.has_value()) {
    node.Fail(Reason::kInvalidValue, second.operand->path(),
              absl::StrCat("only one of ", node.Label(first), " and ", node.Label(second),
                           " is ragged; expected both or neither"));
  } else if (first->ragged && SequencesOf(node, second) &&
             RaggedBatch(node, first) != RaggedBatch(node, second)) {
    node.FailPair("the batch sizes of the ragged offsets", first, second);
  }
}

void InheritSequences(const Arg& from, const Arg& to) {
  if (!from->ragged || !to || to->ragged) return;
  const std::optional<Dim> multiplier =
      (to->strides[0] * from->ragged->multiplier).DividedBy(from->strides[0]);
  if (multiplier && multiplier->constant().value_or(0) > 0) {
    to->ragged = Ragged{from->ragged->offsets, multiplier->constant_term()};
  }
}

}  // namespace kernelwire
