#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "server/plan/passes/fuse_between_matmuls.h"
#include "server/plan/passes/fuser.h"

namespace kernelwire {
namespace {

class RopeFusionPass {
 public:
  RopeFusionPass(SupportsFusion supports, Program& program)
      : instructions_(program.instructions), values_(program.values), fuser_(supports, program) {}

  void TakeNorm(int position) {
    const Operation& rope = instructions_[position].operation;
    const auto x = static_cast<ValueId>(rope.node.rope().x());
    const std::optional<int> writer = fuser_.writer(x);
    if (!writer || rope.fusion.norm || !instructions_[*writer].Runs(v1::Node::kRmsNorm)) return;
    const v1::Node& norm = instructions_[*writer].operation.node;
    if (norm.rms_norm().y() != x) return;

    Operation operation = AsFused(position);
    operation.fusion.norm = AsRowNorm(norm, values_[x]);
    if (!operation.fusion.norm) return;
    operation.fusion.rotation->rope.set_x(norm.rms_norm().x());
    Fuse(position, *writer, std::move(operation), "RMSNorm");
  }

  // An append of heads that a RoPE has rotated.
  void OfferToRope(int position) {
    if (!instructions_[position].operation.fusion.empty()) return;
    MatmulFusion::Append append = AsFused(position).fusion.appends.front();
    const auto rows = static_cast<ValueId>(append.append.values());
    const std::optional<int> rope = fuser_.writer(rows);
    if (!rope || !instructions_[*rope].Runs(v1::Node::kRope)) return;
    const auto y = static_cast<ValueId>(instructions_[*rope].operation.node.rope().y());
    const std::optional<int64_t> first = FirstColumn(values_, rows, kHeadAxes, y, kHeadAxes);
    if (!first) return;
    append.first_column = *first;
    append.rotated = true;
    Join(*rope, position, std::move(append));
  }

  // Any other append can share the launch of a RoPE or an append nearby.
  void OfferToNeighbours(int position) {
    if (!instructions_[position].operation.fusion.empty()) return;
    for (int distance = 1; distance <= kMaxNeighbourDistance; ++distance) {
      for (const int host : {position - distance, position + distance}) {
        if (CanHost(host) && Join(host, position, AsFused(position).fusion.appends.front())) return;
      }
    }
  }

 private:
  // In instructions, most of which are views.
  static constexpr int kMaxNeighbourDistance = 16;

  bool CanHost(int position) const {
    return position >= 0 && std::cmp_less(position, instructions_.size()) &&
           (instructions_[position].Runs(v1::Node::kRope) ||
            instructions_[position].Runs(v1::Node::kCacheAppend));
  }

  // With its own node as a part of its fusion.
  Operation AsFused(int position) const {
    Operation operation = instructions_[position].operation;
    if (!operation.fusion.empty()) return operation;
    const NodeId node = operation.sources.front();
    if (operation.node.has_rope()) {
      operation.fusion.rotation = {.node = node, .rope = operation.node.rope()};
    } else {
      operation.fusion.appends = {{.node = node, .append = operation.node.cache_append()}};
    }
    return operation;
  }

  bool Join(int host, int position, MatmulFusion::Append append) {
    Operation operation = AsFused(host);
    operation.fusion.appends.push_back(std::move(append));
    return Fuse(host, position, std::move(operation), "cache append");
  }

  bool Fuse(int host, int other, Operation operation, std::string_view what) {
    Instruction fused = {.notes = instructions_[host].notes};
    const MatmulFusion& fusion = operation.fusion;
    if (fusion.rotation) fused.reads.push_back(static_cast<ValueId>(fusion.rotation->rope.x()));
    for (const MatmulFusion::Append& each : fusion.appends) {
      if (!each.rotated) fused.reads.push_back(static_cast<ValueId>(each.append.values()));
    }
    AddOperands(fusion, fused);
    fused.operation = std::move(operation);
    return fuser_.Replace({{host, other}}, std::move(fused), what);
  }

  const std::vector<Instruction>& instructions_;
  const ValueTable& values_;
  Fuser fuser_;
};

}  // namespace

void FuseRopeAndAppends(SupportsFusion supports, Program& program) {
  RopeFusionPass pass(supports, program);
  const auto for_each = [&](v1::Node::OpCase op, void (RopeFusionPass::*visit)(int)) {
    for (int position = 0; std::cmp_less(position, program.instructions.size()); ++position) {
      if (program.instructions[position].Runs(op)) (pass.*visit)(position);
    }
  };
  for_each(v1::Node::kRope, &RopeFusionPass::TakeNorm);
  for_each(v1::Node::kCacheAppend, &RopeFusionPass::OfferToRope);
  for_each(v1::Node::kCacheAppend, &RopeFusionPass::OfferToNeighbours);
  program.EraseFused();
}

}  // namespace kernelwire
