#include "server/plan/cost.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <span>
#include <utility>

#include "graph/ir/data_type.h"
#include "graph/ir/operands.h"

namespace kernelwire {
namespace {

struct Speed {
  double operations_per_second;
  double bytes_per_second;
  double nodes_per_second;
};
constexpr Speed kCpuSpeed = {5e10, 5e9, 2e5};
constexpr Speed kGpuSpeed = {4e14, 2e12, 5e5};

constexpr double kWorstSlowdown = 1000;
constexpr double kSerialStepsPerSecond = 1e7;
// Without tensor cores, a whole GPU does at least this many operations in the time that one thread
// takes for one serial step.
constexpr double kScalarOperationsPerStep = 1000;
// Top-k and top-p each narrow the tokens in passes over the row, each of which about halves them.
constexpr double kMaxCutOffPasses = 64;
constexpr double kUsualCutOffPasses = 8;
constexpr double kLeastThreadsPerRow = 32;  // Of a long row, or of a query's keys.
constexpr double kOperationsPerComparison = 10;
constexpr int64_t kMaxFusedHeadDim = 256;

// A new term is merged only with one of this many latest terms, so building takes linear time.
constexpr size_t kSearchedTerms = 32;

double ElementBytes(const TensorInfo& tensor) { return BitsOf(tensor.type) / 8.0; }

// Whether the op reads or writes all of this operand, rather than indexing into it.
bool IsTraversed(const v1::Node& node, const Operand& operand) {
  switch (node.op_case()) {
    case v1::Node::kGather:
      return operand.field != "data";
    case v1::Node::kGroupedMatmul:
      return operand.field == "a" || operand.field == "groups" || operand.is_output();
    case v1::Node::kRope:
      return operand.field == "x" || operand.is_output();
    case v1::Node::kCacheAppend:
      return operand.field == "values";
    case v1::Node::kAttention:
      return !node.attention().has_page_table() || (operand.field != "k" && operand.field != "v");
    default:
      return true;
  }
}

bool IsView(const v1::Node& node) {
  return node.has_reshape() || node.has_transpose() || node.has_slice() || node.has_broadcast();
}

// The serial steps that each operation of a matrix product in `node` adds.
double StepsPerOperation(const Graph& graph, const v1::Node& node) {
  const auto is_wide = [](DataType type) { return BitsOf(type) >= 32; };
  bool is_scalar = FromProto(node.compute_data_type()) != DataType::kFloat32;
  if (node.has_matmul()) {
    is_scalar = is_scalar || is_wide(graph.tensors()[node.matmul().a()].type) ||
                is_wide(graph.tensors()[node.matmul().b()].type);
  } else {
    const v1::Attention& attention = node.attention();
    is_scalar = is_scalar || attention.has_softmax() || !attention.backends().empty();
    for (const int64_t id : {attention.q(), attention.k(), attention.v(), attention.o()}) {
      const TensorInfo& tensor = graph.tensors()[id];
      is_scalar = is_scalar || tensor.type != graph.tensors()[attention.q()].type ||
                  is_wide(tensor.type) || tensor.dims.back().constant() > kMaxFusedHeadDim;
    }
  }
  return is_scalar ? 1 / kScalarOperationsPerStep : 0;
}

// How many keys one query can see, if a window bounds that.
std::optional<double> WindowWidth(const v1::Attention& attention) {
  const int64_t right = attention.causal() ? 0 : attention.window_right();
  if (attention.window_left() < 0 || right < 0) return std::nullopt;
  return static_cast<double>(attention.window_left()) + 1 + static_cast<double>(right);
}

double VolumeAt(const Dims& dims, Sizes sizes) {
  double volume = 1;
  for (const Dim& dim : dims) volume *= static_cast<double>(dim.Evaluate(sizes));
  return volume;
}

}  // namespace

Seconds Cost::TimeOn(DeviceKind device) const {
  const Speed& speed = device == DeviceKind::kCpu ? kCpuSpeed : kGpuSpeed;
  return Seconds(operations / speed.operations_per_second + bytes / speed.bytes_per_second +
                 std::max(nodes, 1.0) / speed.nodes_per_second);
}

Seconds Cost::LongestTimeOn(DeviceKind device) const {
  return kWorstSlowdown * TimeOn(device) + Seconds(serial_steps / kSerialStepsPerSecond);
}

CostModel::CostModel(const Graph& graph) : nodes_(static_cast<double>(graph.nodes().size())) {
  for (const v1::Node& node : graph.nodes()) AddNode(graph, node);
}

Cost CostModel::At(Sizes sizes) const {
  Cost cost{.nodes = nodes_};
  for (const Term& term : terms_) {
    const double volume = VolumeAt(term.factors, sizes);
    cost.operations += volume * term.operations;
    cost.bytes += volume * term.bytes;
    cost.serial_steps += volume * term.serial_steps;
  }
  return cost;
}

void CostModel::AddNode(const Graph& graph, const v1::Node& node) {
  const bool multiplies = node.has_matmul() || node.has_grouped_matmul() || node.has_attention();
  for (const Operand& operand : OperandsOf(node)) {
    const TensorInfo& tensor = graph.tensors()[operand.tensor];
    // A view moves no bytes: its readers are charged for them.
    if (IsView(node) && (tensor.is_virtual || !operand.is_output())) continue;
    if (IsTraversed(node, operand)) Add(tensor.dims, multiplies ? 0 : 1, ElementBytes(tensor));
  }
  if (node.has_attention()) AddAttention(graph, node);
  if (node.has_matmul()) AddMatmul(graph, node);
  if (node.has_grouped_matmul()) AddGroupedMatmul(graph, node.grouped_matmul());
  if (node.has_sample()) AddSample(graph, node.sample());
  if (node.has_top_k()) AddTopK(graph, node.top_k());
}

void CostModel::AddMatmul(const Graph& graph, const v1::Node& node) {
  const Dim& k = graph.tensors()[node.matmul().a()].dims.back();
  Dims products = graph.tensors()[node.matmul().c()].dims;
  products.push_back(k);
  Add(products, 2, 0, 2 * StepsPerOperation(graph, node));
  Add({k}, 0, 0, 1);
}

void CostModel::AddGroupedMatmul(const Graph& graph, const v1::GroupedMatmul& matmul) {
  const TensorInfo& b = graph.tensors()[matmul.b()];
  const Dims& pairs = graph.tensors()[matmul.groups()].dims;
  const Dim& k = b.dims[1];
  const Dim& n = b.dims[2];
  // Whether it gets tensor cores depends on layouts, which are not known yet.
  Add({pairs[0], pairs[1], k, n}, 2, 0, 2 / kScalarOperationsPerStep);
  Add({k}, 0, 0, 1);
  // A call reads no more matrices than it has pairs.
  const bool reads_all =
      VolumeAt(pairs, graph.symbol_maxima()) >= VolumeAt({b.dims[0]}, graph.symbol_maxima());
  Add(reads_all ? b.dims : Dims{pairs[0], pairs[1], k, n}, 0, ElementBytes(b));
}

void CostModel::AddTopK(const Graph& graph, const v1::TopK& top_k) {
  const double comparisons = kOperationsPerComparison * std::log2(top_k.k());
  Add(graph.tensors()[top_k.x()].dims, comparisons, 0, comparisons / kScalarOperationsPerStep);
}

void CostModel::AddSample(const Graph& graph, const v1::Sample& sample) {
  const TensorInfo& logits = graph.tensors()[sample.logits()];
  const int cut_offs = (sample.has_top_k() ? 1 : 0) + (sample.has_top_p() ? 1 : 0) +
                       (sample.has_top_tokens() ? 1 : 0);
  const double passes = cut_offs * kUsualCutOffPasses;
  Add(logits.dims, passes, passes * ElementBytes(logits));
  Add({logits.dims.back()}, 0, 0, (1 + cut_offs * kMaxCutOffPasses) / kLeastThreadsPerRow);
}

void CostModel::AddAttention(const Graph& graph, const v1::Node& node) {
  const v1::Attention& attention = node.attention();
  const TensorInfo& k = graph.tensors()[attention.k()];
  const TensorInfo& v = graph.tensors()[attention.v()];
  Dims keys = {k.dims[k.ragged ? 0 : 1]};
  if (attention.has_page_table()) {
    const Dims& table = graph.tensors()[attention.page_table()].dims;
    keys.push_back(table[1]);
    for (const TensorInfo* pool : {&k, &v}) {
      Dims pages = pool->dims;
      pages[0] = table[0];
      pages.push_back(table[1]);
      Add(pages, 0, ElementBytes(*pool));
    }
  }

  Dims scores = graph.tensors()[attention.q()].dims;
  scores.pop_back();
  // Beside the two products, the softmax takes a few operations even where head_dim is 0.
  double per_score = 2 * VolumeAt({k.dims.back() + v.dims.back() + 2}, graph.symbol_maxima());
  Add(keys, 0, 0, per_score / 2 / kLeastThreadsPerRow);
  if (const std::optional<double> width = WindowWidth(attention);
      width && *width < VolumeAt(keys, graph.symbol_maxima())) {
    per_score *= *width;
  } else {
    scores.insert(scores.end(), keys.begin(), keys.end());
  }
  Add(scores, per_score, 0, per_score * StepsPerOperation(graph, node));
}

void CostModel::Add(const Dims& dims, double operations, double bytes, double serial_steps) {
  Dims factors;
  double count = 1;
  for (const Dim& dim : dims) {
    if (const std::optional<int64_t> size = dim.constant()) {
      count *= static_cast<double>(*size);
    } else {
      factors.push_back(dim);
    }
  }
  const std::span<Term> latest = std::span(terms_).last(std::min(terms_.size(), kSearchedTerms));
  const auto like = std::ranges::find(latest, factors, &Term::factors);
  Term& term = like != latest.end() ? *like : terms_.emplace_back(Term{std::move(factors)});
  term.operations += count * operations;
  term.bytes += count * bytes;
  term.serial_steps += count * serial_steps;
}

}  // namespace kernelwire
