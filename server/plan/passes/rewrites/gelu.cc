// x / 2 * (1 + f), where f is erf(x / √2) or tanh(√(2 / π) * (x + 0.044715 * x³)).

#include <array>
#include <cstddef>
#include <numbers>
#include <optional>

#include "server/plan/passes/rewrites/rewrites.h"

namespace kernelwire::rewrites {
namespace {

// A polynomial's coefficients, from the constant one up. It is the same however a model groups it.
using Cubic = std::array<double, 4>;

struct Form {
  v1::PointwiseMode function;
  Cubic argument;
  v1::PointwiseMode gelu;
};

constexpr double kRootOfTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr std::array<Form, 2> kForms = {{
    {v1::POINTWISE_MODE_ERF, {0, 1 / std::numbers::sqrt2, 0, 0}, v1::POINTWISE_MODE_GELU},
    {v1::POINTWISE_MODE_TANH,
     {0, kRootOfTwoOverPi, 0, 0.044715 * kRootOfTwoOverPi},
     v1::POINTWISE_MODE_GELU_TANH},
}};

std::optional<Cubic> Times(const Cubic& a, const Cubic& b) {
  Cubic product = {};
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < b.size(); ++j) {
      if (i + j < product.size()) {
        product[i + j] += a[i] * b[j];
      } else if (a[i] * b[j] != 0) {
        return std::nullopt;
      }
    }
  }
  return product;
}

class CubicReader {
 public:
  CubicReader(const Pattern& pattern, ValueId x) : pattern_(pattern), x_(x) {}

  std::optional<Cubic> Read(ValueId id) {
    if (id == x_) return Cubic{0, 1};
    if (const std::optional<double> number = pattern_.Constant(id)) return Cubic{*number};
    if (--steps_ < 0) return std::nullopt;
    if (const std::optional<Pattern::Scaled> scaled = pattern_.Scaling(id)) {
      const std::optional<Cubic> rest = Read(scaled->value);
      return rest ? Times(*rest, {scaled->factor}) : std::nullopt;
    }
    if (const std::optional<Pattern::Pair> power = pattern_.Binary(id, v1::POINTWISE_MODE_POW)) {
      if (power->front() != x_) return std::nullopt;
      const std::optional<double> exponent = pattern_.Constant(power->back());
      if (exponent != 2 && exponent != 3) return std::nullopt;
      return exponent == 2 ? Cubic{0, 0, 1} : Cubic{0, 0, 0, 1};
    }
    const std::optional<Pattern::Pair> terms = pattern_.Binary(id, v1::POINTWISE_MODE_ADD);
    const auto inputs = terms ? terms : pattern_.Binary(id, v1::POINTWISE_MODE_MUL);
    if (!inputs) return std::nullopt;
    std::optional<Cubic> a = Read(inputs->front());
    const std::optional<Cubic> b = Read(inputs->back());
    if (!a || !b) return std::nullopt;
    if (!terms) return Times(*a, *b);
    for (size_t i = 0; i < a->size(); ++i) (*a)[i] += (*b)[i];
    return a;
  }

 private:
  const Pattern& pattern_;
  const ValueId x_;
  int steps_ = kMaxSteps;
};

// Only the cubic coefficient is a product of two rounded constants.
bool Agree(const Cubic& found, const Cubic& exact, DataType type) {
  for (size_t i = 0; i < exact.size(); ++i) {
    if (!IsNear(found[i], exact[i], type, i == 3 ? 2 : 1)) return false;
  }
  return true;
}

}  // namespace

std::optional<Rewrite> MatchGelu(const Pattern& pattern, ValueId result) {
  const Pattern::Scaled product = pattern.Unscaled(result);
  for (const auto [left, right] : pattern.EitherOrder(product.value, v1::POINTWISE_MODE_MUL)) {
    const Pattern::Scaled input = pattern.Unscaled(left);
    const Pattern::Scaled gate = pattern.Unscaled(right);
    const ValueId x = input.value;
    const std::optional<ValueId> f = pattern.Plus(gate.value, 1);
    if (!f || product.factor * input.factor * gate.factor != 0.5 ||
        pattern[x].dims != pattern[result].dims || !IsModelType(pattern[x].type)) {
      continue;
    }
    for (const Form& form : kForms) {
      const std::optional<ValueId> argument = pattern.Unary(*f, form.function);
      const std::optional<Cubic> cubic =
          argument ? CubicReader(pattern, x).Read(*argument) : std::nullopt;
      if (!cubic || !Agree(*cubic, form.argument, pattern[result].type)) continue;
      return Rewrite{
          .name = "GELU",
          .reads = {x},
          .saved = *f,
          .emit = [node = PointwiseNode(form.gelu, {x}, result)](Emitter&) { return node; }};
    }
  }
  return std::nullopt;
}

}  // namespace kernelwire::rewrites
