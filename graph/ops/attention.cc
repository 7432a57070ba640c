#include <algorithm>
#include <cmath>
#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/sequences.h"

namespace kernelwire {
namespace {

void CheckAttributes(const NodeContext& node, v1::Attention& op) {
  node.ExpectFinite("scale", op.scale());
  if (op.has_softcap() && !(op.softcap() > 0 && std::isfinite(op.softcap()))) {
    node.FailValue("softcap", op.softcap(), "a positive, finite number");
  }
  if (!(op.dropout() >= 0 && op.dropout() < 1)) {
    node.FailValue("dropout", op.dropout(), "at least 0 and less than 1");
  }
  if (!op.has_window_left()) op.set_window_left(-1);
  if (!op.has_window_right()) op.set_window_right(-1);
  if (op.window_left() < -1) node.FailValue("window_left", op.window_left(), "at least -1");
  if (op.window_right() < -1) node.FailValue("window_right", op.window_right(), "at least -1");
  if (op.alignment() == v1::QUERY_ALIGNMENT_UNSPECIFIED) {
    op.set_alignment(v1::QUERY_ALIGNMENT_BOTTOM_RIGHT);
  }

  auto& backends = *op.mutable_backends();
  std::sort(backends.begin(), backends.end());
  backends.erase(std::unique(backends.begin(), backends.end()), backends.end());
  if (!backends.empty() && backends[0] == v1::ATTENTION_BACKEND_UNSPECIFIED) {
    node.FailValue("backends", "ATTENTION_BACKEND_UNSPECIFIED", "only back ends");
  }
}

bool ExpectFixedHeads(const NodeContext& node, const Arg& arg) {
  const auto fits = [](const Dim& dim) {
    return dim.constant().value_or(INT64_MAX) <= kMaxSequenceLength;
  };
  return (fits(arg.dim(-2)) && fits(arg.dim(-1))) ||
         node.FailDims(arg, "heads and head_dim without names, and below 2^29");
}

// Whether the heads of q, k and v fit together.
bool CheckHeads(NodeContext& node, const Arg& q, const Arg& k, const Arg& v) {
  if (v.rank() != k.rank() || !std::equal(k->dims.begin(), k->dims.end() - 1, v->dims.begin())) {
    return node.FailPair("dimensions before head_dim", k, v);
  }
  if (!ExpectFixedHeads(node, q) || !ExpectFixedHeads(node, k) || !ExpectFixedHeads(node, v)) {
    return false;
  }
  ExpectSameSequences(node, k, v);
  if (q.dim(-1) != k.dim(-1)) node.FailPair("head dimensions", q, k);
  if (!q.dim(-2).DividedBy(k.dim(-2))) {
    node.FailDims(
        q, absl::StrCat("a multiple of the ", node.Spell(k.dim(-2)), " heads of ", node.Label(k)));
  }
  return true;
}

// `scores` is [batch, q_heads, q_len, kv_len].
void CheckOptionalInputs(const NodeContext& node, const Dims& scores, const Dim& kv_heads) {
  const Dim& batch = scores[0];
  const Dim& q_heads = scores[1];
  for (const std::string_view field : {"q_lens", "kv_lens", "q_offset"}) {
    ExpectPerSequence(node, node.Input(field), batch);
  }
  for (const std::string_view field : {"alibi_slopes", "sinks", "k_scale", "v_scale"}) {
    node.ExpectType(node.Input(field), DataType::kFloat32);
  }
  const Arg slopes = node.Input("alibi_slopes");
  node.ExpectDims(slopes, slopes && slopes.rank() == 2 ? Dims{batch, q_heads} : Dims{q_heads});
  node.ExpectDims(node.Input("sinks"), {q_heads});
  node.ExpectOneOr(node.Input("k_scale"), {kv_heads});
  node.ExpectOneOr(node.Input("v_scale"), {kv_heads});
  for (const std::string_view field : {"dropout_seed", "dropout_offset"}) {
    node.ExpectType(node.Input(field), DataType::kInt64);
    node.ExpectDims(node.Input(field), {1});
  }
}

// Ragged and paged sequences have no padded length. The mask's own size stands in for it, and
// kernels check each sequence against that.
void CheckMask(const NodeContext& node, Dims scores, bool has_padded_q, bool has_padded_kv) {
  const Arg mask = node.Input("mask");
  if (!mask) return;
  if (IsInteger(mask->type)) node.FailType(mask, "bool or a float type");
  if (!has_padded_q && mask.rank() > 1) scores[2] = mask.dim(-2);
  if (!has_padded_kv) scores[3] = mask.dim(-1);
  node.ExpectBroadcastsTo(mask, scores);
  ExpectNotRagged(node, mask);
}

void ProduceOutputs(NodeContext& node, const Arg& q, const Arg& v, const Dims& scores) {
  Dims o_dims = q->dims;
  o_dims.back() = v.dim(-1);
  const Arg o = node.Produce("o", o_dims);
  node.ExpectFloat(o);
  if (o && o->ragged) ExpectSameSequences(node, q, o);
  InheritSequences(q, o);

  const Dims lse_dims(scores.begin() + (q->ragged ? 1 : 0), scores.end() - 1);
  const Arg lse = node.Produce("lse", lse_dims, DataType::kFloat32);
  node.ExpectType(lse, DataType::kFloat32);
  ExpectNotRagged(node, lse);

  const Arg softmax = node.Produce("softmax", scores);
  node.ExpectFloat(softmax);
  ExpectNotRagged(node, softmax);
}

}  // namespace

void ResolveAttention(NodeContext& node) {
  v1::Attention& op = *node.proto().mutable_attention();
  CheckAttributes(node, op);
  const Arg q = node.Input("q");
  const Arg k = node.Input("k");
  const Arg v = node.Input("v");
  const Arg table = node.Input("page_table");
  for (const Arg& arg : {q, k, v}) node.ExpectFloat(arg);
  if (table && !op.has_kv_lens()) {
    node.Fail(Reason::kAttributeNotSet, "kv_lens", "kv_lens is not set, which a page_table needs");
  }

  const std::optional<SequenceDims> queries = SequencesOf(node, q);
  const std::optional<SequenceDims> keys =
      table ? PagedSequencesOf(node, k, table) : SequencesOf(node, k);
  if (!queries || !keys || !CheckHeads(node, q, k, v)) return;
  if (queries->batch != keys->batch) {
    node.FailPair(absl::StrCat("batch sizes (", node.Spell(queries->batch), " and ",
                               node.Spell(keys->batch), ")"),
                  q, table ? table : k);
  }
  if (!op.has_scale()) op.set_scale(1 / std::sqrt(static_cast<double>(q.dim(-1).constant_term())));

  const Dims scores = {queries->batch, q.dim(-2), queries->length, keys->length};
  CheckOptionalInputs(node, scores, k.dim(-2));
  CheckMask(node, scores, !q->ragged, !k->ragged && !table);
  ProduceOutputs(node, q, v, scores);
}

}  // namespace kernelwire
