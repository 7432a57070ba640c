#include "server/plan/passes/rewrites/pattern.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/element.h"

namespace kernelwire::rewrites {

double RoundedTo(DataType type, double number) {
  return Decode<double>(type, Encode(type, number));
}

bool IsNear(double number, double exact, DataType type, int roundings) {
  const double epsilon = Decode<double>(type, Encode(type, 1.0) + 1) - 1;
  return std::abs(number - exact) <= roundings * epsilon / 2 * std::abs(exact);
}

Pattern::Pattern(const Graph& graph, const Program& program)
    : graph_(graph), values_(program.values), origins_(values_.size()) {
  const auto is_unusual = [&](ValueId id) {
    const Value& value = values_[id];
    return value.ragged || IsSubByte(value.type) || value.type == DataType::kFloat64;
  };
  for (const Instruction& instruction : program.instructions) {
    if (instruction.writes.size() != 1) continue;
    const ValueId output = instruction.writes.front();
    const v1::Node& node = graph.nodes()[instruction.operation.sources.front()];
    Origin& origin = origins_[output];
    origin.node = &node;
    origin.is_opaque = node.compute_data_type() == v1::DATA_TYPE_FLOAT64 || is_unusual(output) ||
                       std::ranges::any_of(instruction.reads, is_unusual);
    const bool is_view =
        node.has_reshape() || node.has_transpose() || node.has_slice() || node.has_broadcast();
    if (is_view && values_[instruction.reads.front()].type == values_[output].type) {
      origin.viewed = instruction.reads.front();
    }
  }
}

const v1::Node& Pattern::Producer(ValueId id) const {
  return origins_[id].is_opaque ? v1::Node::default_instance() : *origins_[id].node;
}

const v1::Pointwise* Pattern::Arithmetic(ValueId id, v1::PointwiseMode mode) const {
  const v1::Node& node = Producer(id);
  const bool in_integers = node.compute_data_type() == v1::DATA_TYPE_INT32 ||
                           node.compute_data_type() == v1::DATA_TYPE_INT64;
  const bool fits = node.pointwise().mode() == mode && IsModelType(values_[id].type);
  return fits && !in_integers ? &node.pointwise() : nullptr;
}

std::optional<ValueId> Pattern::Unary(ValueId id, v1::PointwiseMode mode) const {
  const v1::Pointwise* node = Arithmetic(id, mode);
  if (node == nullptr) return std::nullopt;
  return Id(node->inputs(0));
}

std::optional<Pattern::Pair> Pattern::Binary(ValueId id, v1::PointwiseMode mode) const {
  const v1::Pointwise* node = Arithmetic(id, mode);
  if (node == nullptr) return std::nullopt;
  return Pair{Id(node->inputs(0)), Id(node->inputs(1))};
}

absl::InlinedVector<Pattern::Pair, 2> Pattern::EitherOrder(ValueId id,
                                                           v1::PointwiseMode mode) const {
  const std::optional<Pair> inputs = Binary(id, mode);
  if (!inputs) return {};
  return {*inputs, Pair{inputs->back(), inputs->front()}};
}

std::optional<ValueId> Pattern::Converted(ValueId id) const {
  std::optional<ValueId> input = Unary(id, v1::POINTWISE_MODE_CAST);
  if (!input) input = Unary(id, v1::POINTWISE_MODE_IDENTITY);
  return input && IsModelType(values_[*input].type) ? input : std::nullopt;
}

std::optional<double> Pattern::Constant(ValueId id, int steps) const {
  const Value& value = values_[id];
  if (value.constant_code) return Decode<double>(value.type, *value.constant_code);
  const std::optional<ValueId> input = origins_[id].viewed ? origins_[id].viewed : Converted(id);
  const std::optional<double> number =
      input && steps > 0 ? Constant(*input, steps - 1) : std::nullopt;
  if (!number) return std::nullopt;
  return RoundedTo(value.type, *number);
}

std::optional<ValueId> Pattern::Plus(ValueId id, double term) const {
  for (const auto [x, other] : EitherOrder(id, v1::POINTWISE_MODE_ADD)) {
    if (Constant(other) == term) return x;
  }
  return std::nullopt;
}

std::optional<Pattern::Scaled> Pattern::Scaling(ValueId id) const {
  const auto keeps_dims = [&](ValueId x) {
    return values_[x].dims == values_[id].dims && IsModelType(values_[x].type);
  };
  if (const auto x = Unary(id, v1::POINTWISE_MODE_NEG); x && keeps_dims(*x)) return Scaled{-1, *x};
  for (const auto [x, other] : EitherOrder(id, v1::POINTWISE_MODE_MUL)) {
    if (const auto factor = Constant(other); factor && keeps_dims(x)) return Scaled{*factor, x};
  }
  if (const std::optional<Pair> quotient = Binary(id, v1::POINTWISE_MODE_DIV)) {
    const auto [x, other] = *quotient;
    const std::optional<double> divisor = Constant(other);
    if (divisor && *divisor != 0 && keeps_dims(x)) return Scaled{1 / *divisor, x};
  }
  return std::nullopt;
}

Pattern::Scaled Pattern::Unscaled(ValueId id) const {
  Scaled result = {.value = id};
  for (int step = 0; step < kMaxSteps; ++step) {
    const std::optional<Scaled> next = Scaling(result.value);
    if (!next) break;
    result = {result.factor * next->factor, next->value};
  }
  return result;
}

ValueId Pattern::Uncast(ValueId id, DataType type) const {
  for (int step = 0; step < kMaxSteps && Holds(values_[id].type, type); ++step) {
    const std::optional<ValueId> input = Converted(id);
    if (!input) break;
    id = *input;
  }
  return id;
}

ValueId Pattern::Unwidened(ValueId id) const {
  for (int step = 0; step < kMaxSteps; ++step) {
    const std::optional<ValueId> input = Converted(id);
    if (!input || !Holds(values_[id].type, values_[*input].type)) break;
    id = *input;
  }
  return id;
}

std::optional<Layout> Pattern::LayoutOf(ValueId id) const {
  return LayoutOf(id, [](ValueId) { return std::optional<ValueId>(); });
}

std::optional<Layout> Pattern::LayoutOf(ValueId id, Bypass bypass, int steps) const {
  if (steps == 0) return std::nullopt;
  const auto& [node, is_opaque, viewed] = origins_[id];
  if (!viewed) {
    const std::optional<ValueId> input = bypass(id);
    return input ? LayoutOf(*input, bypass, steps - 1) : Layout::Of(id, values_[id]);
  }
  std::optional<Layout> layout = is_opaque ? std::nullopt : LayoutOf(*viewed, bypass, steps - 1);
  if (!layout) return std::nullopt;

  const Dims& dims = values_[id].dims;
  if (node->has_reshape()) return layout->Reshaped(dims);
  if (node->has_broadcast()) return layout->Stretched(dims);
  if (node->has_transpose()) return layout->Transposed(node->transpose().permutation());
  for (const v1::Slice::Range& range : node->slice().ranges()) {
    const Dim& begin = graph_.tensors()[id].slice_begins[range.axis()];
    layout = layout->Sliced(range.axis(), begin, dims[range.axis()], range.step());
    if (!layout) break;
  }
  return layout;
}

}  // namespace kernelwire::rewrites
