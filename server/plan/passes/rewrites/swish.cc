// Swish is x * sigmoid(beta * x), or x / (1 + exp(-beta * x)). SwiGLU multiplies it by `up`.

#include <cmath>
#include <optional>

#include "server/plan/passes/rewrites/rewrites.h"

namespace kernelwire::rewrites {
namespace {

struct Swish {
  ValueId x = 0;
  double beta = 1;
  ValueId saved = 0;
};

std::optional<Swish> ReadSwish(const Pattern& pattern, ValueId id) {
  // `applied` is the result of `function`, which should take sign * beta * x.
  const auto read = [&](ValueId x, ValueId applied, v1::PointwiseMode function,
                        double sign) -> std::optional<Swish> {
    const std::optional<ValueId> argument = pattern.Unary(applied, function);
    if (!argument || pattern[x].dims != pattern[id].dims || !IsModelType(pattern[x].type)) {
      return std::nullopt;
    }
    const Pattern::Scaled scaled =
        *argument == x ? Pattern::Scaled{1, x} : pattern.Unscaled(*argument);
    if (scaled.value != x || !std::isnormal(static_cast<float>(scaled.factor))) return std::nullopt;
    return Swish{.x = x, .beta = sign * scaled.factor, .saved = applied};
  };
  for (const auto [x, factor] : pattern.EitherOrder(id, v1::POINTWISE_MODE_MUL)) {
    if (const auto swish = read(x, factor, v1::POINTWISE_MODE_SIGMOID, 1)) return swish;
  }
  const std::optional<Pattern::Pair> quotient = pattern.Binary(id, v1::POINTWISE_MODE_DIV);
  if (!quotient) return std::nullopt;
  const std::optional<ValueId> power = pattern.Plus(quotient->back(), 1);
  return power ? read(quotient->front(), *power, v1::POINTWISE_MODE_EXP, -1) : std::nullopt;
}

// With a SWISH node, the gate's matmul would take an epilogue that costs cuBLASLt a second pass.
// This form stays one pointwise kernel, unless a matmul kernel takes all of it.
Rewrite Gated(const Swish& swish, ValueId up, ValueId result) {
  const auto emit = [x = swish.x, up, result](Emitter& emitter) {
    const DataType type = emitter.TypeOf(result);
    const ValueId sigmoid = emitter.Compute(v1::POINTWISE_MODE_SIGMOID, {x}, type);
    const ValueId gate = emitter.Compute(v1::POINTWISE_MODE_MUL, {x, sigmoid}, type);
    return PointwiseNode(v1::POINTWISE_MODE_MUL, {gate, up}, result);
  };
  return {.name = "SwiGLU", .reads = {swish.x, up}, .saved = swish.saved, .emit = emit};
}

}  // namespace

std::optional<Rewrite> MatchSwish(const Pattern& pattern, ValueId result) {
  for (const auto [gate, up] : pattern.EitherOrder(result, v1::POINTWISE_MODE_MUL)) {
    const std::optional<Swish> swish = ReadSwish(pattern, gate);
    if (swish && swish->beta == 1 && pattern[gate].type == pattern[result].type) {
      return Gated(*swish, up, result);
    }
  }
  const std::optional<Swish> swish = ReadSwish(pattern, result);
  if (!swish) return std::nullopt;
  v1::Node node = PointwiseNode(v1::POINTWISE_MODE_SWISH, {swish->x}, result);
  node.mutable_pointwise()->set_swish_beta(swish->beta);
  return Rewrite{
      .name = "Swish", .reads = {swish->x}, .saved = swish->saved, .emit = [node](Emitter&) {
        return node;
      }};
}

}  // namespace kernelwire::rewrites
