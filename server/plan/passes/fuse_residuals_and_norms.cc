#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "server/plan/ir/dataflow.h"
#include "server/plan/passes/fuse_between_matmuls.h"
#include "server/plan/passes/fuser.h"

namespace kernelwire {
namespace {

class ResidualFusionPass {
 public:
  ResidualFusionPass(SupportsFusion supports, Program& program)
      : instructions_(program.instructions), dataflow_(program), fuser_(supports, program) {}

  // As Gemma has one at the end of each block.
  void TakeNormOfAddend(int position) {
    if (!IsPlainAdd(position)) return;
    const v1::Pointwise add = instructions_[position].operation.node.pointwise();
    for (const int addend : {1, 0}) {
      const std::optional<int> norm = Producer(static_cast<ValueId>(add.inputs(addend)));
      if (!norm || !IsPlainNorm(*norm)) continue;
      Operation operation = instructions_[position].operation;
      operation.chain = {instructions_[*norm].operation.node};
      operation.fusion.residual = static_cast<ValueId>(add.inputs(1 - addend));
      if (Fuse(*norm, position, std::move(operation), /*keeps_result=*/false, "RMSNorm")) return;
    }
  }

  // Here a norm or a dynamic quantize is at `position`.
  void TakeAdd(int position) {
    Operation operation = instructions_[position].operation;
    if (operation.fusion.residual || operation.fusion.up ||
        (operation.node.has_quantize() && operation.chain.empty())) {
      return;
    }
    const std::optional<int> writer = Producer(instructions_[position].reads.front());
    if (!writer || !instructions_[*writer].Runs(v1::Node::kPointwise)) return;
    const Operation& add = instructions_[*writer].operation;
    if (!add.fusion.residual && !IsPlainAdd(*writer)) return;

    operation.fusion.residual = add.fusion.residual.value_or(add.node.pointwise().inputs(1));
    operation.chain.insert(operation.chain.begin(), add.node);
    const bool keeps_sum = !dataflow_.IsSeenOnlyBy(1, instructions_[*writer].writes.front());
    if (!keeps_sum) operation.chain.front().mutable_pointwise()->clear_output();
    operation.chain.insert(operation.chain.begin(), add.chain.begin(), add.chain.end());
    Fuse(*writer, position, std::move(operation), keeps_sum, "residual");
  }

 private:
  std::optional<int> Producer(ValueId id) const {
    const std::optional<int> writer = fuser_.writer(id);
    return writer && instructions_[*writer].writes.front() == id ? writer : std::nullopt;
  }

  bool IsPlainNorm(int position) const {
    const Instruction& instruction = instructions_[position];
    return instruction.Runs(v1::Node::kRmsNorm) && instruction.operation.fusion.empty();
  }

  bool IsPlainAdd(int position) const {
    const Operation& operation = instructions_[position].operation;
    return operation.node.pointwise().mode() == v1::POINTWISE_MODE_ADD && operation.chain.empty();
  }

  // The second instruction reads the result of the first.
  bool Fuse(int first, int second, Operation operation, bool keeps_result, std::string_view what) {
    Instruction fused = instructions_[second];
    Instruction absorbed = instructions_[first];
    fused.Absorb(absorbed);
    if (keeps_result) fused.writes.push_back(absorbed.writes.front());
    fused.operation = std::move(operation);
    return fuser_.Replace({{second, first}}, std::move(fused), what);
  }

  const std::vector<Instruction>& instructions_;
  const Dataflow dataflow_;
  Fuser fuser_;
};

}  // namespace

void FuseResidualsAndNorms(SupportsFusion supports, Program& program) {
  ResidualFusionPass pass(supports, program);
  for (int position = 0; std::cmp_less(position, program.instructions.size()); ++position) {
    const Instruction& instruction = program.instructions[position];
    if (instruction.Runs(v1::Node::kPointwise)) {
      pass.TakeNormOfAddend(position);
    } else if (instruction.Runs(v1::Node::kRmsNorm) || instruction.Runs(v1::Node::kLayerNorm) ||
               instruction.Runs(v1::Node::kQuantize)) {
      pass.TakeAdd(position);
    }
  }
  program.EraseFused();
}

}  // namespace kernelwire
