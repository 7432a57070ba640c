// softmax(scores) × v, with any views of its result. See scores.h for the scores.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "server/plan/passes/rewrites/rewrites.h"
#include "server/plan/passes/rewrites/scores.h"

namespace kernelwire::rewrites {
namespace {

// Wider heads get no flash_attn kernel, and suit plain matmuls.
constexpr int64_t kMaxHeadDim = 256;
// The op's limit on the batch, the heads and the lengths.
constexpr int64_t kMaxSize = (int64_t{1} << 29) - 1;

// Until they are emitted, the operands are [batch, heads, rows, columns].
enum Axis : uint8_t { kBatch, kHeads, kRows, kColumns };

struct Attention {
  Scores scores;
  Layout v;
  Layout o;
};

// The value that `result` is a rearrangement of, and where its elements are to be written.
std::optional<std::pair<ValueId, Layout>> Destination(const Pattern& pattern, ValueId result) {
  ValueId id = result;
  std::optional<Layout> layout = Layout::Of(result, pattern[result]);
  for (int step = 0; step < kMaxSteps && layout; ++step) {
    if (pattern[id].type != pattern[result].type) break;
    const v1::Node& node = pattern.Producer(id);
    if (node.has_reshape()) {
      id = Id(node.reshape().input());
      layout = layout->Reshaped(pattern[id].dims);
    } else if (node.has_transpose()) {
      id = Id(node.transpose().input());
      std::vector<int> inverse(layout->rank());
      for (int axis = 0; axis < layout->rank(); ++axis) {
        inverse[node.transpose().permutation(axis)] = axis;
      }
      layout = layout->Transposed(inverse);
    } else {
      return std::pair(id, *std::move(layout));
    }
  }
  return std::nullopt;
}

// The input of the softmax along the last axis that gives these probabilities.
std::optional<ValueId> SoftmaxInput(const Pattern& pattern, ValueId id, DataType type) {
  for (int step = 0; step < kMaxSteps; ++step) {
    id = pattern.Uncast(id, type);
    const std::optional<ValueId> input = Regrouped(pattern, id);
    if (!input) break;
    id = *input;
  }
  const v1::Node& node = pattern.Producer(id);
  if (!node.has_softmax() || node.softmax().axis() != pattern[id].rank() - 1 ||
      !Holds(pattern[id].type, type)) {
    return std::nullopt;
  }
  return Id(node.softmax().x());
}

// Any fixed divisor of the batch is right. The model's own avoids copies.
int64_t CountHeads(const Scores& scores) {
  if (scores.batch.size() > 1) {
    if (const auto heads = Volume(std::span(scores.batch).subspan(1)).constant()) return *heads;
  }
  const int rank = scores.q.rank();
  if (rank == 2 || scores.q.axes[rank - 3].empty()) return 1;
  return scores.q.axes[rank - 3].back().size.constant().value_or(1);
}

bool SplitHeads(Attention& attention) {
  Scores& scores = attention.scores;
  const int64_t heads = CountHeads(scores);
  const std::optional<Dim> batch = Volume(scores.batch).DividedBy(heads);
  if (!batch) return false;

  std::vector<Layout*> operands = {&scores.q, &scores.k, &attention.v, &attention.o};
  for (Mask& mask : scores.masks) operands.push_back(&mask.term);
  for (Layout* operand : operands) {
    const Dims dims = operand->dims();
    std::optional<Layout> split = operand->Reshaped({*batch, heads, dims.end()[-2], dims.back()});
    if (!split) return false;
    *operand = *std::move(split);
  }
  for (Mask& mask : scores.masks) mask.term = mask.term.Compacted();
  return true;
}

// How many heads in a row are copies of one.
int64_t GroupSize(const Layout& operand) {
  const Layout::Axis& heads = operand.axes[kHeads];
  return heads.empty() || heads.back().stride != 0 ? 1 : heads.back().size.constant_term();
}

void DropRepeatedHeads(Layout& k, Layout& v) {
  const int64_t group = std::gcd(GroupSize(k), GroupSize(v));
  if (group == 1) return;
  for (Layout* operand : {&k, &v}) {
    const int64_t left = GroupSize(*operand) / group;
    operand->axes[kHeads].pop_back();
    if (left > 1) operand->axes[kHeads].push_back({left, 0});
  }
}

bool SuitsTheKernels(const Pattern& pattern, const Attention& attention) {
  const auto fits = [&](const Dim& size) { return pattern.Largest(size) <= kMaxSize; };
  const auto repeats = [](const Layout::Extent& extent) { return extent.stride == 0; };
  const Scores& scores = attention.scores;
  for (const Layout* operand : {&scores.k, &attention.v}) {
    const Dims dims = operand->dims();
    if (!std::ranges::all_of(dims, fits) ||
        dims[kColumns].constant().value_or(kMaxSize) > kMaxHeadDim) {
      return false;
    }
    // Keys that sequences share would be copied for each of them.
    if (std::ranges::any_of(operand->axes[kBatch], repeats)) return false;
  }
  const auto is_ordinary = [](double number) { return std::isnormal(static_cast<float>(number)); };
  return attention.o.IsStrided() && std::ranges::all_of(attention.o.dims(), fits) &&
         is_ordinary(scores.scale.constant) && is_ordinary(scores.softcap.value_or(1)) &&
         CanCombine(scores.masks);
}

v1::Node Emit(const Attention& attention, Emitter& emitter) {
  const Scores& scores = attention.scores;
  const auto place = [&](const Layout& operand) {
    return emitter.Place(operand.Swapped(kHeads, kRows));
  };
  v1::Node node;
  v1::Attention& op = *node.mutable_attention();
  op.set_q(place(scores.q));
  op.set_k(place(scores.k));
  op.set_v(place(attention.v));
  op.set_o(place(attention.o));
  op.set_window_left(-1);
  op.set_window_right(-1);
  op.set_alignment(v1::QUERY_ALIGNMENT_BOTTOM_RIGHT);
  op.set_scale(scores.scale.constant);
  if (scores.softcap) op.set_softcap(*scores.softcap);
  if (!scores.masks.empty()) op.set_mask(Combine(scores.masks, emitter));
  for (const auto& [mode, number] : scores.scale.factors) {
    const ValueId so_far = op.has_k_scale() ? Id(op.k_scale()) : emitter.Constant(1);
    op.set_k_scale(emitter.Compute(mode, {so_far, emitter.Place(number)}));
  }
  return node;
}

// softmax(x × w1) × w2 suits the matmul kernels, which read weights in place and fuse more.
bool IsTwoLinearLayers(const Pattern& pattern, const Scores& scores) {
  const Value& weights = pattern[pattern.Producer(scores.product).matmul().b()];
  return weights.rank() == 2 && scores.scale.constant == 1 && scores.scale.factors.empty();
}

std::optional<Attention> Read(const Pattern& pattern, ValueId result) {
  const DataType type = pattern[result].type;
  auto destination = Destination(pattern, result);
  if (!destination) return std::nullopt;
  auto& [product, o] = *destination;
  const std::optional<Pattern::Pair> factors = Factors(pattern, product);
  if (!factors) return std::nullopt;

  const auto [probabilities, values] = *factors;
  const std::optional<ValueId> logits = SoftmaxInput(pattern, probabilities, type);
  if (!logits || pattern[values].type != type) return std::nullopt;
  std::optional<Scores> scores = ReadScores(pattern, *logits, type);
  const std::optional<Layout> v = pattern.LayoutOf(values);
  if (!scores || !v || IsTwoLinearLayers(pattern, *scores)) return std::nullopt;
  // If v has the larger batch, SplitHeads refuses it.
  return Attention{*std::move(scores), OverBatch(*v, pattern[product]), std::move(o)};
}

}  // namespace

std::optional<Rewrite> MatchAttention(const Pattern& pattern, ValueId result) {
  std::optional<Attention> attention = Read(pattern, result);
  if (!attention || !SplitHeads(*attention)) return std::nullopt;
  Scores& scores = attention->scores;
  DropRepeatedHeads(scores.k, attention->v);
  if (!SuitsTheKernels(pattern, *attention)) return std::nullopt;

  Rewrite rewrite = {.name = "attention",
                     .reads = {scores.q.base, scores.k.base, attention->v.base},
                     .saved = scores.product};
  for (const Mask& mask : scores.masks) rewrite.reads.push_back(mask.term.base);
  for (const Scale::Factor& factor : scores.scale.factors) {
    rewrite.reads.push_back(factor.number.base);
  }
  rewrite.emit = [found = *std::move(attention)](Emitter& emitter) { return Emit(found, emitter); };
  return rewrite;
}

}  // namespace kernelwire::rewrites
