#include "server/plan/passes/rewrites/scores.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

namespace kernelwire::rewrites {
namespace {

// A recursive descent from the softmax to the product. Each method reads the scores before one kind
// of node, and then applies that node. `stored` is the narrowest type from there to the softmax.
class Reader {
 public:
  Reader(const Pattern& pattern, DataType type) : pattern_(pattern), type_(type) {}

  std::optional<Scores> Read(ValueId id, DataType stored) {
    const Value& value = pattern_[id];
    if (--steps_ < 0 || !Holds(value.type, type_) || value.rank() < 2) return std::nullopt;
    if (IsHalf(value.type)) stored = value.type;

    for (const auto read : {&Reader::Product, &Reader::Moved, &Reader::Scaled, &Reader::Capped,
                            &Reader::Biased, &Reader::Selected}) {
      std::optional<Scores> scores = (this->*read)(id, stored);
      if (!scores) continue;
      if (value.dims.size() - 2 > scores->batch.size()) {
        scores->batch.assign(value.dims.begin(), value.dims.end() - 2);
      }
      return scores;
    }
    return std::nullopt;
  }

 private:
  std::optional<Scores> Product(ValueId id, DataType /*stored*/) {
    const std::optional<Pattern::Pair> factors = Factors(pattern_, id);
    if (!factors) return std::nullopt;
    Scale scale;
    const std::optional<Layout> a = Operand(factors->front(), scale);
    const std::optional<Layout> b = Operand(factors->back(), scale);
    if (!a || !b) return std::nullopt;
    const int rank = pattern_[id].rank();
    return Scores{.product = id,
                  .q = OverBatch(*a, pattern_[id]),
                  .k = OverBatch(*b, pattern_[id]).Swapped(rank - 2, rank - 1),
                  .scale = std::move(scale)};
  }

  // The kernels accumulate in float32, so q and k need not be widened.
  std::optional<Layout> Operand(ValueId id, Scale& scale) const {
    const auto bypass = [&](ValueId value) -> std::optional<ValueId> {
      const ValueId narrow = pattern_.Unwidened(value);
      if (narrow != value && pattern_[narrow].type == type_) return narrow;
      Scale larger = scale;
      const std::optional<ValueId> input = larger.Take(pattern_, value);
      if (!input || !Holds(pattern_[value].type, pattern_[*input].type) ||
          !Holds(pattern_[*input].type, type_)) {
        return std::nullopt;
      }
      scale = std::move(larger);
      return input;
    };
    std::optional<Layout> layout = pattern_.LayoutOf(id, bypass);
    return layout && pattern_[layout->base].type == type_ ? layout : std::nullopt;
  }

  std::optional<Scores> Moved(ValueId id, DataType stored) {
    for (const std::optional<ValueId> input :
         {pattern_.Unary(id, v1::POINTWISE_MODE_CAST),
          pattern_.Unary(id, v1::POINTWISE_MODE_IDENTITY), Regrouped(pattern_, id)}) {
      if (input) return Read(*input, stored);
    }
    // The transpose of k × qᵀ.
    const v1::Transpose& transpose = pattern_.Producer(id).transpose();
    const auto& axes = transpose.permutation();
    const int rank = axes.size();
    if (rank < 2 || axes[rank - 2] != rank - 1 || axes[rank - 1] != rank - 2 ||
        !std::is_sorted(axes.begin(), axes.end() - 2)) {
      return std::nullopt;
    }
    std::optional<Scores> scores = Unmasked(Id(transpose.input()), stored);
    if (scores) std::swap(scores->q, scores->k);
    return scores;
  }

  std::optional<Scores> Scaled(ValueId id, DataType stored) {
    Scale scale;
    const std::optional<ValueId> input = scale.Take(pattern_, id);
    std::optional<Scores> scores = input ? Unmasked(*input, stored) : std::nullopt;
    if (!scores) return std::nullopt;
    if (scores->softcap) {
      if (!scale.factors.empty() || !(scale.constant > 0)) return std::nullopt;
      *scores->softcap *= scale.constant;
    }
    scores->scale.Take(pattern_, id);
    return scores;
  }

  // tanh(s) is a cap of 1, and c * tanh(s) caps c * s at c.
  std::optional<Scores> Capped(ValueId id, DataType stored) {
    const std::optional<ValueId> input = pattern_.Unary(id, v1::POINTWISE_MODE_TANH);
    std::optional<Scores> scores = input ? Unmasked(*input, stored) : std::nullopt;
    if (!scores || scores->softcap) return std::nullopt;
    scores->softcap = 1;
    return scores;
  }

  std::optional<Scores> Biased(ValueId id, DataType stored) {
    if (const std::optional<Pattern::Pair> inputs = pattern_.Binary(id, v1::POINTWISE_MODE_SUB)) {
      return Masked(id, *inputs, {.kind = Mask::Kind::kSubtract, .stored = stored});
    }
    for (const Pattern::Pair& inputs : pattern_.EitherOrder(id, v1::POINTWISE_MODE_ADD)) {
      std::optional<Scores> scores =
          Masked(id, inputs, {.kind = Mask::Kind::kAdd, .stored = stored});
      if (scores) return scores;
    }
    return std::nullopt;
  }

  std::optional<Scores> Selected(ValueId id, DataType stored) {
    const v1::Pointwise& select = pattern_.Producer(id).pointwise();
    if (select.mode() != v1::POINTWISE_MODE_SELECT) return std::nullopt;
    const bool keeps = pattern_.Constant(Id(select.inputs(2))).has_value();
    const std::optional<double> fill = pattern_.Constant(Id(select.inputs(keeps ? 2 : 1)));
    if (!fill) return std::nullopt;
    return Masked(id, {Id(select.inputs(keeps ? 1 : 2)), Id(select.inputs(0))},
                  {.kind = keeps ? Mask::Kind::kKeep : Mask::Kind::kHide,
                   .stored = stored,
                   .fill = RoundedTo(stored, *fill)});
  }

  std::optional<Scores> Masked(ValueId id, Pattern::Pair inputs, Mask mask) {
    const auto [input, term] = inputs;
    const DataType type = pattern_[term].type;
    const Dims& dims = pattern_[id].dims;
    if (pattern_[input].dims != dims) return std::nullopt;
    if (mask.selects() ? type != DataType::kBool : !IsModelType(type)) return std::nullopt;
    std::optional<Scores> scores = Read(input, mask.stored);
    const std::optional<Layout> layout = scores ? pattern_.LayoutOf(term) : std::nullopt;
    if (!scores || !layout) return std::nullopt;
    mask.term = layout->Stretched(dims);
    scores->masks.push_back(std::move(mask));
    return scores;
  }

  std::optional<Scores> Unmasked(ValueId id, DataType stored) {
    std::optional<Scores> scores = Read(id, stored);
    return scores && scores->masks.empty() ? scores : std::nullopt;
  }

  const Pattern& pattern_;
  const DataType type_;
  int steps_ = 2 * kMaxSteps;  // For all branches together.
};

// The input of a reshape, or of a transpose that moves only axes of size 1, as einsum's do.
std::optional<ValueId> InSameOrder(const Pattern& pattern, ValueId id) {
  const v1::Node& node = pattern.Producer(id);
  if (node.has_reshape()) return Id(node.reshape().input());
  if (!node.has_transpose()) return std::nullopt;
  const ValueId input = Id(node.transpose().input());
  auto moved = node.transpose().permutation() |
               std::views::filter([&](int axis) { return pattern[input].dim(axis) != 1; });
  return std::ranges::is_sorted(moved) ? std::optional(input) : std::nullopt;
}

}  // namespace

std::optional<ValueId> Scale::Take(const Pattern& pattern, ValueId id) {
  if (const std::optional<Pattern::Scaled> scaled = pattern.Scaling(id)) {
    constant *= scaled->factor;
    return scaled->value;
  }
  const auto take = [&](v1::PointwiseMode mode, Pattern::Pair inputs) {
    const auto [x, number] = inputs;
    if (Volume(pattern[number].dims) != 1 || !IsModelType(pattern[number].type) ||
        pattern[x].dims != pattern[id].dims || !IsModelType(pattern[x].type)) {
      return false;
    }
    std::optional<Layout> layout = pattern.LayoutOf(number);
    if (!layout) return false;
    layout->axes.resize(1);
    factors.push_back({mode, *std::move(layout)});
    return true;
  };
  for (const Pattern::Pair& inputs : pattern.EitherOrder(id, v1::POINTWISE_MODE_MUL)) {
    if (take(v1::POINTWISE_MODE_MUL, inputs)) return inputs.front();
  }
  const std::optional<Pattern::Pair> inputs = pattern.Binary(id, v1::POINTWISE_MODE_DIV);
  if (inputs && take(v1::POINTWISE_MODE_DIV, *inputs)) return inputs->front();
  return std::nullopt;
}

std::optional<Scores> ReadScores(const Pattern& pattern, ValueId id, DataType type) {
  return Reader(pattern, type).Read(id, DataType::kFloat32);
}

std::optional<Pattern::Pair> Factors(const Pattern& pattern, ValueId id) {
  const v1::Matmul& matmul = pattern.Producer(id).matmul();
  if (!matmul.has_a() || matmul.has_a_scale() || matmul.has_b_scale() ||
      matmul.has_b_zero_point() || matmul.has_c_scale()) {
    return std::nullopt;
  }
  return Pattern::Pair{Id(matmul.a()), Id(matmul.b())};
}

Layout OverBatch(const Layout& operand, const Value& product) {
  Dims dims = product.dims;
  const Dims own = operand.dims();
  std::copy(own.end() - 2, own.end(), dims.end() - 2);
  return operand.Stretched(dims);
}

std::optional<ValueId> Regrouped(const Pattern& pattern, ValueId id) {
  const Value& output = pattern[id];
  if (output.rank() < 2) return std::nullopt;
  for (int step = 0; step < kMaxSteps; ++step) {
    const std::optional<ValueId> source = InSameOrder(pattern, id);
    if (!source || pattern[*source].type != output.type) break;
    id = *source;
    const Value& input = pattern[id];
    if (input.rank() >= 2 && input.dim(-1) == output.dim(-1) && input.dim(-2) == output.dim(-2)) {
      return id;
    }
  }
  return std::nullopt;
}

}  // namespace kernelwire::rewrites
