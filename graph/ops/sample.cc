#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/sequences.h"

namespace kernelwire {
namespace {

constexpr int64_t kMaxTopCount = 512;

void ResolveEntries(NodeContext& node, const Dims& rows) {
  const Arg tokens = node.Input("entry_tokens");
  const Arg offsets = node.Input("entry_offsets");
  for (const std::string_view field : {"entry_offsets", "bias", "factor", "penalty"}) {
    if (!tokens && node.Input(field)) {
      node.Fail(Reason::kInvalidValue, field, absl::StrCat(field, " needs entry_tokens"));
    }
  }
  if (!tokens) return;
  if (!offsets)
    node.Fail(Reason::kInvalidValue, "entry_tokens", "entry_tokens needs entry_offsets");
  node.ExpectIndexType(offsets);
  node.ExpectDims(offsets, {Volume(rows) + 1});
  node.ExpectIndexType(tokens);
  if (!node.ExpectRank(tokens, 1, "[entries]")) return;
  for (const std::string_view field : {"bias", "factor", "penalty"}) {
    node.ExpectFloat(node.Input(field));
    node.ExpectOneOr(node.Input(field), tokens->dims);
  }
}

void ResolveTop(NodeContext& node, const Arg& logits) {
  const v1::Sample& op = node.proto().sample();
  if (op.has_top_tokens() != op.has_top_logprobs()) {
    node.Fail(Reason::kInvalidValue, op.has_top_tokens() ? "top_tokens" : "top_logprobs",
              "top_tokens and top_logprobs need each other");
  } else if (!op.has_top_tokens()) {
    if (op.top_count() != 0) node.FailValue("top_count", op.top_count(), "0 without top_tokens");
  } else if (op.top_count() < 1 || op.top_count() > kMaxTopCount) {
    node.FailValue("top_count", op.top_count(), absl::StrCat("1 to ", kMaxTopCount));
  } else if (node.ExpectAtMost("top_count", "top_count", op.top_count(), logits.dim(-1))) {
    Dims dims = logits->dims;
    dims.back() = op.top_count();
    node.ExpectIndexType(node.Produce("top_tokens", dims, DataType::kInt64));
    node.ExpectType(node.Produce("top_logprobs", dims, DataType::kFloat32), DataType::kFloat32);
  }
}

}  // namespace

void ResolveSample(NodeContext& node) {
  const Arg logits = node.Input("logits");
  node.ExpectFloat(logits);
  node.ExpectAtLeast("logits", "vocabulary", logits.dim(-1), 1);
  node.ExpectAtMost("logits", "vocabulary", logits.dim(-1), INT32_MAX);
  Dims rows(logits->dims.begin(), logits->dims.end() - 1);
  if (rows.empty()) {
    ExpectNotRagged(node, logits);
    rows = {1};
  }
  for (const std::string_view field : {"temperature", "top_p", "min_p"}) {
    node.ExpectFloat(node.Input(field));
    node.ExpectOneOr(node.Input(field), rows);
  }
  for (const std::string_view field : {"top_k", "seed", "offset"}) {
    node.ExpectIndexType(node.Input(field));
    node.ExpectOneOr(node.Input(field), rows);
  }
  ResolveEntries(node, rows);
  node.ExpectIndexType(node.Produce("tokens", rows, DataType::kInt64));
  for (const std::string_view field : {"scores", "logprobs"}) {
    node.ExpectType(node.Produce(field, rows, DataType::kFloat32), DataType::kFloat32);
  }
  ResolveTop(node, logits);
}

}  // namespace kernelwire
