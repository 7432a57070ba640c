// RMSNorm is x / sqrt(mean(x²) + epsilon) * scale. LayerNorm is that of x - mean(x), plus a bias.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include "server/plan/ir/strides.h"
#include "server/plan/passes/rewrites/rewrites.h"

namespace kernelwire::rewrites {
namespace {

// A reduction divides a longer row among blocks, and a norm does not.
constexpr int64_t kMaxRowLength = 1 << 16;

struct Norm {
  ValueId x = 0;
  ValueId squares = 0;
  int axis = 0;
  double epsilon = 0;
  bool centered = false;
  std::optional<ValueId> scale;
  std::optional<ValueId> bias;
};

// A mean of the dimensions of `x` from `axis` on, which keeps them with size 1.
struct Mean {
  ValueId x = 0;
  int axis = 0;
};

// A recursive descent from the result, whose type says which casts may be skipped.
class Reader {
 public:
  Reader(const Pattern& pattern, DataType type) : pattern_(pattern), type_(type) {}

  std::optional<Norm> WithBias(ValueId id) const {
    id = pattern_.Uncast(id, type_);
    for (const auto [rest, bias] : pattern_.EitherOrder(id, v1::POINTWISE_MODE_ADD)) {
      std::optional<Norm> norm = WithScale(rest);
      if (!norm || !norm->centered || !IsWeight(bias, *norm)) continue;
      norm->bias = pattern_.Unwidened(bias);
      return norm;
    }
    return WithScale(id);
  }

 private:
  std::optional<Norm> WithScale(ValueId id) const {
    id = pattern_.Uncast(id, type_);
    for (const auto [rest, scale] : pattern_.EitherOrder(id, v1::POINTWISE_MODE_MUL)) {
      std::optional<Norm> norm = Bare(pattern_.Uncast(rest, type_));
      if (!norm || !IsWeight(scale, *norm)) continue;
      norm->scale = pattern_.Unwidened(scale);
      return norm;
    }
    return Bare(id);
  }

  std::optional<Norm> Bare(ValueId id) const {
    if (const std::optional<Pattern::Pair> quotient = pattern_.Binary(id, v1::POINTWISE_MODE_DIV)) {
      return Normalized(quotient->front(), UnderRoot(quotient->back()));
    }
    for (const auto [x, factor] : pattern_.EitherOrder(id, v1::POINTWISE_MODE_MUL)) {
      if (std::optional<Norm> norm = Normalized(x, UnderInverseRoot(factor))) return norm;
    }
    return std::nullopt;
  }

  // x / sqrt(radicand).
  std::optional<Norm> Normalized(ValueId x, std::optional<ValueId> radicand) const {
    if (!radicand) return std::nullopt;
    Norm norm = {.x = pattern_.Unwidened(x)};
    ValueId variance = *radicand;
    for (const auto [term, other] : pattern_.EitherOrder(*radicand, v1::POINTWISE_MODE_ADD)) {
      if (const std::optional<double> epsilon = pattern_.Constant(other)) {
        variance = term;
        norm.epsilon = *epsilon;
      }
    }
    const std::optional<Mean> mean = MeanOf(variance);
    const std::optional<ValueId> squared = mean ? Squared(mean->x) : std::nullopt;
    if (!mean || !squared || !std::isfinite(norm.epsilon) || norm.epsilon < 0) return std::nullopt;
    norm.squares = mean->x;
    norm.axis = mean->axis;

    // The numerator and the variance may each subtract the mean for themselves.
    const std::optional<ValueId> uncentered = Uncentered(norm.x, norm.axis);
    norm.centered = uncentered && uncentered == Uncentered(*squared, norm.axis);
    if (!norm.centered && norm.x != *squared) return std::nullopt;
    if (norm.centered) norm.x = *uncentered;
    return pattern_[norm.squares].dims == pattern_[norm.x].dims ? std::optional(norm)
                                                                : std::nullopt;
  }

  std::optional<ValueId> UnderRoot(ValueId id) const {
    const std::optional<ValueId> radicand = pattern_.Unary(id, v1::POINTWISE_MODE_SQRT);
    return radicand ? radicand : Base(id, 0.5);
  }

  std::optional<ValueId> UnderInverseRoot(ValueId id) const {
    id = pattern_.Uncast(id, type_);
    if (const auto radicand = pattern_.Unary(id, v1::POINTWISE_MODE_RSQRT)) return radicand;
    if (const auto root = pattern_.Unary(id, v1::POINTWISE_MODE_RECIPROCAL))
      return UnderRoot(*root);
    const std::optional<Pattern::Pair> quotient = pattern_.Binary(id, v1::POINTWISE_MODE_DIV);
    if (quotient && pattern_.Constant(quotient->front()) == 1) return UnderRoot(quotient->back());
    return Base(id, -0.5);
  }

  std::optional<ValueId> Squared(ValueId id) const {
    std::optional<ValueId> x = Base(id, 2);
    const std::optional<Pattern::Pair> product = pattern_.Binary(id, v1::POINTWISE_MODE_MUL);
    if (product && product->front() == product->back()) x = product->front();
    if (!x) return std::nullopt;
    return pattern_.Unwidened(*x);
  }

  std::optional<ValueId> Base(ValueId id, double exponent) const {
    const std::optional<Pattern::Pair> power = pattern_.Binary(id, v1::POINTWISE_MODE_POW);
    if (!power || pattern_.Constant(power->back()) != exponent) return std::nullopt;
    return power->front();
  }

  // x, if it is x - mean(x).
  std::optional<ValueId> Uncentered(ValueId id, int axis) const {
    const std::optional<Pattern::Pair> difference = pattern_.Binary(id, v1::POINTWISE_MODE_SUB);
    if (!difference) return std::nullopt;
    const ValueId x = pattern_.Unwidened(difference->front());
    const std::optional<Mean> mean = MeanOf(difference->back());
    if (!mean || mean->axis != axis || pattern_.Unwidened(mean->x) != x) return std::nullopt;
    return x;
  }

  std::optional<Mean> MeanOf(ValueId id) const {
    auto [factor, reduced] = pattern_.Unscaled(id);
    if (const v1::Node& node = pattern_.Producer(reduced); node.has_reshape()) {
      if (pattern_[node.reshape().input()].type != pattern_[reduced].type) return std::nullopt;
      reduced = Id(node.reshape().input());
    }
    const v1::Reduce& reduce = pattern_.Producer(reduced).reduce();
    if (!reduce.has_x() || !IsModelType(pattern_[reduced].type)) return std::nullopt;

    const Value& x = pattern_[reduce.x()];
    const int axis = reduce.axes().empty() ? 0 : x.rank() - reduce.axes_size();
    Dims kept = x.dims;
    std::fill(kept.begin() + axis, kept.end(), 1);
    const Dim length = RowLength(x, x.rank() - axis);
    if (std::ranges::any_of(reduce.axes(), [&](int each) { return each < axis; }) ||
        pattern_[id].dims != kept || pattern_.Largest(length) > kMaxRowLength) {
      return std::nullopt;
    }
    const auto count = static_cast<double>(length.constant().value_or(0));
    const bool averages = reduce.mode() == v1::REDUCE_MODE_SUM
                              ? IsNear(factor * count, 1, DataType::kFloat32)
                              : reduce.mode() == v1::REDUCE_MODE_MEAN && factor == 1;
    return averages ? std::optional(Mean{Id(reduce.x()), axis}) : std::nullopt;
  }

  // Whether all rows share it.
  bool IsWeight(ValueId id, const Norm& norm) const {
    const Value& weight = pattern_[id];
    const int row_axes = std::min(pattern_[norm.x].rank() - norm.axis, weight.rank());
    return IsModelType(weight.type) && RowCount(weight, row_axes) == 1;
  }

  const Pattern& pattern_;
  const DataType type_;
};

v1::Node NodeOf(const Norm& norm, ValueId y) {
  const auto fill = [&](auto& op) {
    op.set_x(norm.x);
    op.set_y(y);
    op.set_axis(norm.axis);
    op.set_epsilon(norm.epsilon);
    if (norm.scale) op.set_scale(*norm.scale);
  };
  v1::Node node;
  if (norm.centered) {
    fill(*node.mutable_layer_norm());
    if (norm.bias) node.mutable_layer_norm()->set_bias(*norm.bias);
  } else {
    fill(*node.mutable_rms_norm());
  }
  return node;
}

}  // namespace

std::optional<Rewrite> MatchNorm(const Pattern& pattern, ValueId result) {
  const std::optional<Norm> norm = Reader(pattern, pattern[result].type).WithBias(result);
  if (!norm || !IsModelType(pattern[norm->x].type) ||
      pattern[norm->x].dims != pattern[result].dims) {
    return std::nullopt;
  }
  Rewrite rewrite = {.name = norm->centered ? "LayerNorm" : "RMSNorm",
                     .reads = {norm->x},
                     .saved = norm->squares,
                     .emit = [node = NodeOf(*norm, result)](Emitter&) { return node; }};
  for (const std::optional<ValueId> weight : {norm->scale, norm->bias}) {
    if (weight) rewrite.reads.push_back(*weight);
  }
  return rewrite;
}

}  // namespace kernelwire::rewrites
