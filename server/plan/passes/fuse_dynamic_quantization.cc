#include "server/plan/passes/fuse_dynamic_quantization.h"

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "server/plan/ir/dataflow.h"
#include "server/plan/ir/strides.h"
#include "server/plan/passes/gated_sum.h"

namespace kernelwire {
namespace {

ValueId Id(int64_t operand) { return static_cast<ValueId>(operand); }

class DynamicQuantizationPass {
 public:
  DynamicQuantizationPass(SupportsFusion supports, Program& program)
      : supports_(supports),
        instructions_(program.instructions),
        values_(program.values),
        dataflow_(program) {}

  void Offer(int position) {
    std::optional<Match> match = MatchScales(position);
    if (!match) return;
    if (const absl::Status support = supports_(match->operation); !support.ok()) {
      if (support.message().empty()) return;
      instructions_[position].notes.push_back(
          absl::StrCat("not fused: finding the scales, since ", support.message()));
      return;
    }
    const std::optional<Match> longer = WithPrologue(*match);
    Replace(longer && supports_(longer->operation).ok() ? *longer : *match);
  }

 private:
  struct Match {
    Operation operation;
    std::vector<int> members;  // From the quantize backwards.
    std::string_view prologue;
  };

  // The instruction that yields `id`, if it runs `op` in float32.
  std::optional<int> Producer(ValueId id, v1::Node::OpCase op) const {
    const std::optional<int> position = dataflow_.producer(id);
    return position && Runs(*position, op) ? position : std::nullopt;
  }

  bool Runs(int position, v1::Node::OpCase op) const {
    return instructions_[position].Runs(op) &&
           OperationAt(position).node.compute_data_type() == v1::DATA_TYPE_FLOAT32;
  }

  const Operation& OperationAt(int position) const { return instructions_[position].operation; }

  std::optional<Match> MatchScales(int position) const {
    if (!Runs(position, v1::Node::kQuantize)) return std::nullopt;
    const v1::Quantize& quantize = OperationAt(position).node.quantize();
    const ValueId x = Id(quantize.x());
    const ValueId scale = Id(quantize.scale());
    if (quantize.has_zero_point() || quantize.block_size() == 0 ||
        quantize.axis() != values_[x].rank() - 1) {
      return std::nullopt;
    }

    const std::optional<int> scaler = Producer(scale, v1::Node::kPointwise);
    if (!scaler || !DividesAndClamps(OperationAt(*scaler))) return std::nullopt;
    const v1::Node& division = OperationAt(*scaler).chain.front();
    const ValueId largest = Id(division.pointwise().inputs(0));
    const std::optional<int> reducer = Producer(largest, v1::Node::kReduce);
    if (!reducer || !dataflow_.IsSeenOnlyBy(1, largest) ||
        values_[largest].dims != values_[scale].dims || !Holds(largest, x)) {
      return std::nullopt;
    }
    const std::optional<int> abs = AbsUnder(OperationAt(*reducer).node.reduce(), quantize);
    if (!abs || dataflow_.IsUpdatedBetween(*abs, position, {{x}})) return std::nullopt;

    Operation operation = OperationAt(position);
    operation.chain = {division, OperationAt(*scaler).node};
    return Match{.operation = std::move(operation), .members = {position, *scaler, *reducer, *abs}};
  }

  // max(input / constant, constant).
  bool DividesAndClamps(const Operation& operation) const {
    if (operation.chain.size() != 1) return false;
    const v1::Pointwise& division = operation.chain.front().pointwise();
    const v1::Pointwise& maximum = operation.node.pointwise();
    return division.mode() == v1::POINTWISE_MODE_DIV && maximum.mode() == v1::POINTWISE_MODE_MAX &&
           maximum.inputs(0) == division.output() && values_[division.inputs(1)].constant_code &&
           values_[maximum.inputs(1)].constant_code &&
           values_[division.output()].type == DataType::kFloat32;
  }

  // Whether the type of `id` holds every number of that of `x`.
  bool Holds(ValueId id, ValueId x) const {
    return values_[id].type == values_[x].type || values_[id].type == DataType::kFloat32;
  }

  // The position of abs(x), if `reduce` takes its maximum over each of the quantize's blocks.
  std::optional<int> AbsUnder(const v1::Reduce& reduce, const v1::Quantize& quantize) const {
    const Value& blocks = values_[reduce.x()];
    const ValueId magnitudes = values_.storage(Id(reduce.x()));
    const std::optional<int> position = Producer(magnitudes, v1::Node::kPointwise);
    if (!position || reduce.mode() != v1::REDUCE_MODE_MAX || reduce.axes_size() != 1 ||
        reduce.axes(0) != blocks.rank() - 1 || blocks.dim(-1) != quantize.block_size()) {
      return std::nullopt;
    }
    const Operation& abs = OperationAt(*position);
    const int reads = magnitudes == reduce.x() ? 1 : 2;  // A reshape counts.
    const bool matches = abs.node.pointwise().mode() == v1::POINTWISE_MODE_ABS &&
                         abs.node.pointwise().inputs(0) == quantize.x() && abs.chain.empty() &&
                         dataflow_.IsSeenOnlyBy(reads, magnitudes) &&
                         Holds(magnitudes, Id(quantize.x())) && blocks.IsContiguous() &&
                         values_[magnitudes].IsContiguous() &&
                         Volume(blocks.dims) == Volume(values_[quantize.x()].dims) &&
                         Volume(values_[reduce.y()].dims) == RowCount(blocks);
    return matches ? position : std::nullopt;
  }

  std::optional<Match> WithPrologue(Match match) const {
    Operation& operation = match.operation;
    const ValueId x = Id(operation.node.quantize().x());
    if (!dataflow_.IsSeenOnlyBy(2, x)) return std::nullopt;
    const auto is_like_x = [&](ValueId id) {
      return values_[id].type == values_[x].type && values_[id].dims == values_[x].dims;
    };
    const auto starting_from = [&](int position, ValueId source, std::string_view name) {
      operation.node.mutable_quantize()->set_x(source);
      match.members.push_back(position);
      match.prologue = name;
      return match;
    };

    if (const std::optional<int> norm = Producer(x, v1::Node::kRmsNorm)) {
      const ValueId source = instructions_[*norm].reads.front();
      operation.fusion.norm = AsRowNorm(OperationAt(*norm).node, values_[source]);
      if (!operation.fusion.norm || !is_like_x(source)) return std::nullopt;
      return starting_from(*norm, source, "RMSNorm");
    }
    const std::optional<int> gate = Producer(x, v1::Node::kPointwise);
    const auto stays_float = [&](const v1::Node& node) {
      return IsFloat(values_[node.pointwise().output()].type);
    };
    if (!gate || !absl::c_all_of(OperationAt(*gate).chain, stays_float)) return std::nullopt;
    for (const GatedSum& sum : ReadAsGatedSums(OperationAt(*gate))) {
      if (sum.residual || !sum.up || !is_like_x(sum.gate) || !is_like_x(*sum.up)) continue;
      operation.epilogue = sum.activation;
      operation.fusion.up = WeightValues{.b = *sum.up};
      return starting_from(*gate, sum.gate, "gate");
    }
    return std::nullopt;
  }

  // The fused instruction takes the place of the first member, which reads all the data. That only
  // makes results available sooner.
  void Replace(const Match& match) {
    const v1::Quantize& quantize = match.operation.node.quantize();
    Instruction fused = {.operation = match.operation,
                         .reads = instructions_[match.members.back()].reads,
                         .writes = {Id(quantize.y()), Id(quantize.scale())},
                         .notes = {"fused: finding the scales"}};
    if (!match.prologue.empty()) fused.notes.push_back(absl::StrCat("fused: ", match.prologue));
    std::vector<NodeId>& sources = fused.operation.sources;
    sources.clear();
    for (const int member : match.members) {
      const std::vector<NodeId>& nodes = OperationAt(member).sources;
      sources.insert(sources.end(), nodes.begin(), nodes.end());
      instructions_[member].kind = Instruction::Kind::kFused;
    }
    instructions_[match.members.back()] = std::move(fused);
  }

  SupportsFusion supports_;
  std::vector<Instruction>& instructions_;
  const ValueTable& values_;
  const Dataflow dataflow_;
};

}  // namespace

void FuseDynamicQuantization(SupportsFusion supports, Program& program) {
  DynamicQuantizationPass pass(supports, program);
  for (int position = 0; std::cmp_less(position, program.instructions.size()); ++position) {
    pass.Offer(position);
  }
  program.EraseFused();
}

}  // namespace kernelwire
