// RoPE on the halves x1 and x2 of each head, in either of two forms:
//
//   x * cos + concatenate(-x2, x1) * sin, where each table holds its angles twice
//   concatenate(x1 * cos - x2 * sin, x2 * cos + x1 * sin)

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "server/plan/passes/rewrites/rewrites.h"

namespace kernelwire::rewrites {
namespace {

struct Rope {
  Layout x;
  Layout cos;  // Stretched over half of x.
  Layout sin;
  ValueId saved = 0;
};

// The parts of a concatenation of two along the last axis, which converts no type.
std::optional<Pattern::Pair> Halves(const Pattern& pattern, ValueId id) {
  const v1::Concatenate& node = pattern.Producer(id).concatenate();
  if (node.inputs_size() != 2 || node.axis() != pattern[id].rank() - 1) return std::nullopt;
  const Value& first = pattern[node.inputs(0)];
  const Value& second = pattern[node.inputs(1)];
  if (first.dims != second.dims || first.type != pattern[id].type || second.type != first.type) {
    return std::nullopt;
  }
  return Pattern::Pair{Id(node.inputs(0)), Id(node.inputs(1))};
}

// The value whose rows are those of x1 and then x2, if they lie so in memory.
std::optional<Layout> Joined(const Pattern& pattern, ValueId x1, ValueId x2) {
  std::optional<Layout> first = pattern.LayoutOf(x1);
  if (!first || first->axes.back().size() != 1) return std::nullopt;
  Layout::Extent& row = first->axes.back().front();
  Layout second = *first;
  second.offset = second.offset + row.size * row.stride;
  if (second != pattern.LayoutOf(x2)) return std::nullopt;
  row.size = row.size * 2;
  return first;
}

// Whether the graph proves the halves of each row equal. What a caller binds may hold anything.
bool HasEqualHalves(const Pattern& pattern, ValueId table) {
  std::vector<int64_t> pending = {table};
  for (int step = 0; step < kMaxSteps && !pending.empty(); ++step) {
    const ValueId id = Id(pending.back());
    pending.pop_back();
    const Value& value = pattern[id];
    const v1::Node& node = pattern.Producer(id);
    const std::optional<Pattern::Pair> halves = Halves(pattern, id);
    if (value.dim(-1) == 1 || (halves && halves->front() == halves->back())) continue;

    if (node.has_pointwise()) {
      const auto& inputs = node.pointwise().inputs();
      pending.insert(pending.end(), inputs.begin(), inputs.end());
    } else if (node.has_broadcast()) {
      pending.push_back(node.broadcast().input());
    } else if (node.has_reshape() && pattern[node.reshape().input()].dim(-1) == value.dim(-1)) {
      pending.push_back(node.reshape().input());
    } else if (node.has_gather() &&
               node.gather().axis() < pattern[node.gather().data()].rank() - 1) {
      pending.push_back(node.gather().data());
    } else {
      return false;
    }
  }
  return pending.empty();
}

// The first half of each row of a table that is broadcast to `dims`.
std::optional<Layout> Table(const Pattern& pattern, ValueId id, const Dims& dims,
                            const Dim& pairs) {
  const std::optional<Layout> layout = pattern.LayoutOf(id);
  if (!layout || !IsModelType(pattern[id].type)) return std::nullopt;
  return layout->Stretched(dims).Sliced(static_cast<int>(dims.size()) - 1, 0, pairs);
}

// x * cos + rotated * sin.
std::optional<Rope> ReadSum(const Pattern& pattern, Pattern::Pair plain, Pattern::Pair turned,
                            const Dims& dims) {
  const auto [x, cos] = plain;
  const auto [rotated, sin] = turned;
  const std::optional<Pattern::Pair> halves = Halves(pattern, rotated);
  if (!halves) return std::nullopt;
  const std::optional<Pattern::Scaled> x2 = pattern.Scaling(halves->front());
  if (!x2 || x2->factor != -1) return std::nullopt;
  const std::optional<Layout> whole = Joined(pattern, halves->back(), x2->value);
  if (!whole || whole != pattern.LayoutOf(x) || pattern[x].dims != dims ||
      !HasEqualHalves(pattern, cos) || !HasEqualHalves(pattern, sin)) {
    return std::nullopt;
  }
  const Dim& pairs = pattern[x2->value].dim(-1);
  const std::optional<Layout> cosines = Table(pattern, cos, dims, pairs);
  const std::optional<Layout> sines = Table(pattern, sin, dims, pairs);
  if (!cosines || !sines) return std::nullopt;
  return Rope{*whole, *cosines, *sines, rotated};
}

std::optional<Rope> ReadSum(const Pattern& pattern, ValueId result) {
  for (const auto [left, right] : pattern.EitherOrder(result, v1::POINTWISE_MODE_ADD)) {
    for (const Pattern::Pair& plain : pattern.EitherOrder(left, v1::POINTWISE_MODE_MUL)) {
      for (const Pattern::Pair& turned : pattern.EitherOrder(right, v1::POINTWISE_MODE_MUL)) {
        if (auto rope = ReadSum(pattern, plain, turned, pattern[result].dims)) return rope;
      }
    }
  }
  return std::nullopt;
}

// Whether `id` is a * b + c * d.
bool IsSumOfProducts(const Pattern& pattern, ValueId id, Pattern::Pair ab, Pattern::Pair cd) {
  const auto multiplies = [&](ValueId product, Pattern::Pair factors) {
    return std::ranges::count(pattern.EitherOrder(product, v1::POINTWISE_MODE_MUL), factors) > 0;
  };
  return std::ranges::any_of(
      pattern.EitherOrder(id, v1::POINTWISE_MODE_ADD),
      [&](Pattern::Pair terms) { return multiplies(terms[0], ab) && multiplies(terms[1], cd); });
}

std::optional<Rope> ReadConcatenation(const Pattern& pattern, ValueId result) {
  const std::optional<Pattern::Pair> halves = Halves(pattern, result);
  if (!halves) return std::nullopt;
  const auto [low, high] = *halves;
  const std::optional<Pattern::Pair> terms = pattern.Binary(low, v1::POINTWISE_MODE_SUB);
  if (!terms) return std::nullopt;
  const Dims& dims = pattern[low].dims;
  for (const auto [x1, cos] : pattern.EitherOrder(terms->front(), v1::POINTWISE_MODE_MUL)) {
    for (const auto [x2, sin] : pattern.EitherOrder(terms->back(), v1::POINTWISE_MODE_MUL)) {
      if (pattern[x1].dims != dims || !IsSumOfProducts(pattern, high, {x2, cos}, {x1, sin})) {
        continue;
      }
      const std::optional<Layout> whole = Joined(pattern, x1, x2);
      const std::optional<Layout> cosines = Table(pattern, cos, dims, dims.back());
      const std::optional<Layout> sines = Table(pattern, sin, dims, dims.back());
      if (whole && cosines && sines) return Rope{*whole, *cosines, *sines, low};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Rewrite> MatchRope(const Pattern& pattern, ValueId result) {
  const int rank = pattern[result].rank();
  if (rank != 3 && rank != 4) return std::nullopt;
  std::optional<Rope> rope = ReadSum(pattern, result);
  if (!rope) rope = ReadConcatenation(pattern, result);
  if (!rope || !IsModelType(pattern[rope->x.base].type) || !rope->x.IsStrided() ||
      !rope->cos.IsStrided() || !rope->sin.IsStrided()) {
    return std::nullopt;
  }

  // The op's heads are the axis before the last, and share their angles.
  int heads = rank - 2;
  while (heads >= 0 && !(rope->cos.Repeats(heads) && rope->sin.Repeats(heads))) --heads;
  if (heads < 0) return std::nullopt;
  const auto emit = [found = *rope, y = Layout::Of(result, pattern[result]), heads,
                     place = rank - 2](Emitter& emitter) {
    const auto table = [&](const Layout& stretched) {
      Layout layout = stretched.Swapped(heads, place);
      layout.axes.erase(layout.axes.begin() + place);
      return emitter.Place(layout);
    };
    v1::Node node;
    v1::Rope& op = *node.mutable_rope();
    op.set_x(emitter.Place(found.x.Swapped(heads, place)));
    op.set_cos(table(found.cos));
    op.set_sin(table(found.sin));
    op.set_y(emitter.Place(y.Swapped(heads, place)));
    return node;
  };
  return Rewrite{.name = "RoPE",
                 .reads = {rope->x.base, rope->cos.base, rope->sin.base},
                 .saved = rope->saved,
                 .emit = emit};
}

}  // namespace kernelwire::rewrites
