#include "server/plan/passes/fuse_experts.h"

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "server/plan/ir/dataflow.h"
#include "server/plan/ir/expert_block.h"
#include "server/plan/ir/strides.h"
#include "server/plan/passes/fuser.h"

namespace kernelwire {
namespace {

ValueId Id(int64_t operand) { return static_cast<ValueId>(operand); }

// What the block's kernels fetch from memory.
ValueIds ReadsOf(const ExpertBlock& block, const Operation& operation) {
  ValueIds reads;
  const auto add = [&](std::initializer_list<std::optional<int64_t>> ids) {
    for (const std::optional<int64_t> id : ids) {
      if (id) reads.push_back(Id(*id));
    }
  };
  add({block.first->grouped_matmul().a(), block.residual});
  for (const v1::Node* node : {block.first, block.second}) {
    const v1::GroupedMatmul& matmul = node->grouped_matmul();
    add({matmul.b(), Optional(matmul.has_bias(), matmul.bias()),
         Optional(matmul.has_b_scale(), matmul.b_scale()),
         Optional(matmul.has_b_zero_point(), matmul.b_zero_point())});
  }
  if (block.top_k != nullptr) {
    add({block.top_k->x()});
  } else {
    add({block.first->grouped_matmul().groups(), block.weights});
  }
  if (operation.fusion.norm) add({operation.fusion.norm->scale});
  return reads;
}

// Each public method tries to make the instruction at `position` the start or a part of a block.
// The Fuser decides whether that is legal.
class ExpertPass {
 public:
  ExpertPass(SupportsFusion supports, Program& program)
      : supports_(supports),
        instructions_(program.instructions),
        values_(program.values),
        dataflow_(program),
        fuser_(supports, program) {}

  void OfferSecondProduct(int position) {
    const v1::GroupedMatmul& second = NodeAt(position).grouped_matmul();
    const std::optional<int> gate = Producer(second.a(), v1::Node::kPointwise);
    if (!gate) return;
    for (const ValueId input : instructions_[*gate].reads) {
      const std::optional<int> first = Producer(values_.storage(input), v1::Node::kGroupedMatmul);
      if (!first || BlockAt(*first) ||
          NodeAt(*first).grouped_matmul().groups() != second.groups()) {
        continue;
      }
      Operation operation = Extended(*first, {*gate, position});
      const std::optional<ExpertBlock> block = BlockOf(operation);
      if (block && GatesHalves(*block)) {
        Fuse({*first, *gate, position}, std::move(operation), "gate and second product");
      }
      return;
    }
  }

  void OfferSum(int position) {
    const v1::Reduce& sum = NodeAt(position).reduce();
    const std::optional<int> product = Producer(sum.x(), v1::Node::kPointwise);
    if (!product || sum.mode() != v1::REDUCE_MODE_SUM || sum.axes_size() != 1 || sum.axes(0) != 1 ||
        sum.keep_dims()) {
      return;
    }
    const std::optional<int> block = BlockUnder(*product, v1::POINTWISE_MODE_MUL);
    if (!block || BlockAt(*block)->weights) return;
    Fuse({*block, *product, position}, Extended(*block, {*product, position}), "weighted sum");
  }

  void OfferResidual(int position) {
    const std::optional<int> block = BlockUnder(position, v1::POINTWISE_MODE_ADD);
    if (!block || !BlockAt(*block)->weights || BlockAt(*block)->residual) return;
    Fuse({*block, position}, Extended(*block, {position}), "residual");
  }

  // Here it is a block that is at `position`. Its ids and weights must come from one top-k.
  void TakeTopK(int position) {
    const std::optional<ExpertBlock> block = BlockAt(position);
    if (!block || !block->weights || block->top_k != nullptr) return;
    const ValueId chosen = values_.storage(*block->weights);
    const std::optional<int> softmax = Producer(chosen, v1::Node::kSoftmax);
    const std::optional<int> top =
        Producer(softmax ? NodeAt(*softmax).softmax().x() : chosen, v1::Node::kTopK);
    if (!top || (softmax && NodeAt(*softmax).softmax().axis() != 1)) return;
    const v1::TopK& top_k = NodeAt(*top).top_k();
    Value column = values_[chosen];
    column.dims.push_back(1);
    column.strides.push_back(1);
    if (top_k.indices() != block->first->grouped_matmul().groups() || top_k.axis() != 1 ||
        top_k.smallest() || !IsView(*block->weights, chosen, column.dims, column.strides, 0)) {
      return;
    }
    Operation operation = instructions_[position].operation;
    std::vector<int> members = {position};
    for (const std::optional<int> member : {softmax, top}) {
      if (!member) continue;
      operation.chain.insert(operation.chain.begin(), NodeAt(*member));
      members.push_back(*member);
    }
    Fuse(members, std::move(operation), "top-k");
  }

  // The block repeats the RMS norm that it shares with its router, which can then fuse it too.
  void CopyNorm(int position) {
    if (!BlockAt(position)) return;
    Operation operation = instructions_[position].operation;
    const ValueId a = Id(operation.node.grouped_matmul().a());
    const ValueId y = values_.storage(a);
    const std::optional<int> norm = Producer(y, v1::Node::kRmsNorm);
    if (!norm) return;
    const ValueIds& inputs = instructions_[*norm].reads;
    const Value& x = values_[inputs.front()];
    operation.fusion.norm = AsRowNorm(NodeAt(*norm), x);
    std::optional<Dims> strides = ReshapedStrides(x, values_[a].dims);
    if (!operation.fusion.norm || !strides || x.type != values_[y].type ||
        x.dim(-1) != values_[a].dim(-1) || FirstColumn(values_, a, 1, y, 1) != 0 ||
        NodeAt(*norm).compute_data_type() != v1::DATA_TYPE_FLOAT32 ||
        dataflow_.IsUpdatedBetween(*norm, position, inputs) ||
        !RouterTakesNorm(*operation.fusion.norm, y, *norm, position)) {
      return;
    }
    operation.node.mutable_grouped_matmul()->set_a(
        values_.AddView(inputs.front(), values_[a].dims, *std::move(strides)));
    Fuse({position}, std::move(operation), "RMSNorm");
  }

 private:
  void Fuse(const std::vector<int>& members, Operation operation, std::string_view what) {
    const std::optional<ExpertBlock> block = BlockOf(operation);
    const auto keeps_precision = [&](const v1::Node& node) {
      if (node.has_softmax()) return HoldsAccumulators(values_[node.softmax().y()].type);
      if (node.has_reduce()) return HoldsAccumulators(values_[node.reduce().y()].type);
      return !node.has_pointwise() || HoldsAccumulators(values_[node.pointwise().output()].type);
    };
    if (!block || !absl::c_all_of(operation.chain, keeps_precision)) return;
    Instruction fused = {.reads = ReadsOf(*block, operation),
                         .writes = {block->y},
                         .notes = instructions_[members.front()].notes};
    fused.operation = std::move(operation);
    fuser_.Replace(members, std::move(fused), what);
  }

  // The operation at `position`, with the nodes of later ones at the end of its chain.
  Operation Extended(int position, std::initializer_list<int> later) const {
    Operation operation = instructions_[position].operation;
    for (const int each : later) {
      absl::c_copy(instructions_[each].operation.chain, std::back_inserter(operation.chain));
      operation.chain.push_back(NodeAt(each));
    }
    return operation;
  }

  // Whether the gate takes the first half of each row of the first product, and `up` the second.
  bool GatesHalves(const ExpertBlock& block) const {
    const ValueId both = Id(block.first->grouped_matmul().c());
    const Value& whole = values_[both];
    const Dims& dims = values_[block.second->grouped_matmul().a()].dims;
    return dims == Dims{whole.dim(0), whole.dim(1), dims.back()} &&
           dims.back() * 2 == whole.dim(2) && HoldsAccumulators(whole.type) &&
           IsView(block.gate, both, dims, whole.strides, 0) &&
           IsView(block.up, both, dims, whole.strides, dims.back() * whole.stride(2));
  }

  bool IsView(ValueId id, ValueId base, const Dims& dims, const Dims& strides,
              const Dim& offset) const {
    return values_.storage(id) == base && values_[id].dims == dims &&
           HasStrides(values_[id], strides) && values_.offset(id) == offset;
  }

  // Whether a matmul between the two positions reads `y`, and has a kernel that would fuse its
  // norm.
  bool RouterTakesNorm(const MatmulFusion::Norm& norm, ValueId y, int first, int last) const {
    return absl::c_any_of(
        std::span(instructions_).subspan(first, last - first), [&](const Instruction& each) {
          if (!each.Runs(v1::Node::kMatmul) || each.operation.node.matmul().a() != y) return false;
          Operation router = each.operation;
          router.fusion.norm = norm;
          return supports_(router).ok();
        });
  }

  // The last block whose result, with its dims, goes into a lone pointwise node of this mode.
  std::optional<int> BlockUnder(int position, v1::PointwiseMode mode) const {
    const v1::Pointwise& node = NodeAt(position).pointwise();
    if (node.mode() != mode || !instructions_[position].operation.chain.empty())
      return std::nullopt;
    std::optional<int> last;
    for (const int64_t input : node.inputs()) {
      const std::optional<int> block = Producer(input, v1::Node::kGroupedMatmul);
      if (block && BlockAt(*block) && values_[input].dims == values_[node.output()].dims) {
        last = std::max(last, block);
      }
    }
    return last;
  }

  // The instruction whose first result is `id`, if it runs `op`.
  std::optional<int> Producer(int64_t id, v1::Node::OpCase op) const {
    const std::optional<int> writer = fuser_.writer(Id(id));
    const bool matches =
        writer && instructions_[*writer].Runs(op) && instructions_[*writer].writes.front() == id;
    return matches ? writer : std::nullopt;
  }

  std::optional<ExpertBlock> BlockOf(const Operation& operation) const {
    return ExpertBlock::Of(operation, [&](int64_t id) -> const Value& { return values_[id]; });
  }
  std::optional<ExpertBlock> BlockAt(int position) const {
    return BlockOf(instructions_[position].operation);
  }
  const v1::Node& NodeAt(int position) const { return instructions_[position].operation.node; }

  SupportsFusion supports_;
  const std::vector<Instruction>& instructions_;
  ValueTable& values_;
  const Dataflow dataflow_;
  Fuser fuser_;
};

}  // namespace

void FuseExperts(SupportsFusion supports, Program& program) {
  ExpertPass pass(supports, program);
  const auto for_each = [&](v1::Node::OpCase op, void (ExpertPass::*visit)(int)) {
    for (int position = 0; std::cmp_less(position, program.instructions.size()); ++position) {
      if (program.instructions[position].Runs(op)) (pass.*visit)(position);
    }
  };
  for_each(v1::Node::kGroupedMatmul, &ExpertPass::OfferSecondProduct);
  for_each(v1::Node::kReduce, &ExpertPass::OfferSum);
  for_each(v1::Node::kPointwise, &ExpertPass::OfferResidual);
  for_each(v1::Node::kGroupedMatmul, &ExpertPass::TakeTopK);
  for_each(v1::Node::kGroupedMatmul, &ExpertPass::CopyNorm);
  program.EraseFused();
}

}  // namespace kernelwire
