// attention(q × constant, ...), as Whisper and BART write it. The op has a scale of its own.

#include <cmath>
#include <optional>
#include <utility>

#include "graph/ir/operands.h"
#include "server/plan/passes/rewrites/rewrites.h"

namespace kernelwire::rewrites {

std::optional<Rewrite> MatchScaledQueries(const Pattern& pattern, ValueId result) {
  const v1::Node& node = pattern.Producer(result);
  if (!node.has_attention()) return std::nullopt;

  const ValueId queries = Id(node.attention().q());
  double scale = node.attention().scale();
  std::optional<ValueId> product;
  std::optional<Layout> q = pattern.LayoutOf(queries, [&](ValueId id) -> std::optional<ValueId> {
    const std::optional<Pattern::Scaled> scaled = pattern.Scaling(id);
    if (!scaled || pattern[scaled->value].type != pattern[id].type) return std::nullopt;
    scale *= scaled->factor;
    product = id;
    return scaled->value;
  });
  if (!q || !product || !std::isnormal(static_cast<float>(scale))) return std::nullopt;

  v1::Node unscaled = node;
  unscaled.mutable_attention()->set_q(q->base);
  unscaled.mutable_attention()->set_scale(scale);
  Rewrite rewrite = {.name = "scaled queries", .saved = *product};
  for (const Operand& operand : OperandsOf(unscaled)) {
    if (!operand.is_output()) rewrite.reads.push_back(Id(operand.tensor));
  }
  rewrite.emit = [unscaled = std::move(unscaled), q = *std::move(q)](Emitter& emitter) {
    v1::Node placed = unscaled;
    placed.mutable_attention()->set_q(emitter.Place(q));
    return placed;
  };
  return rewrite;
}

}  // namespace kernelwire::rewrites
