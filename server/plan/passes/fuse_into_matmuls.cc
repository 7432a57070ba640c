#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "server/plan/ir/strides.h"
#include "server/plan/passes/fuser.h"
#include "server/plan/passes/gated_sum.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {
namespace {

ValueId Id(int64_t operand) { return static_cast<ValueId>(operand); }

std::string Describe(const GatedSum& sum) {
  std::vector<std::string_view> parts;
  if (sum.activation != Epilogue{}) parts.push_back(NameOf(sum.activation.activation));
  if (sum.up) parts.emplace_back("gate");
  if (sum.residual) parts.emplace_back("residual");
  return absl::StrJoin(parts, " + ");
}

// Each public method tries to fuse one kind of instruction into the adjacent matmul. It builds the
// combined operation, and the Fuser decides whether the replacement is legal.
class MatmulFusionPass {
 public:
  MatmulFusionPass(SupportsFusion supports, Program& program)
      : instructions_(program.instructions), values_(program.values), fuser_(supports, program) {}

  void OfferPointwise(int position) {
    const Operation& pointwise = instructions_[position].operation;
    const auto stays_float = [&](const v1::Node& node) {
      return IsFloat(values_[node.pointwise().output()].type);
    };
    if (!absl::c_all_of(pointwise.chain, stays_float)) return;
    for (const GatedSum& sum : ReadAsGatedSums(pointwise)) {
      if (JoinGatedSum(position, sum)) return;
    }
  }

  void OfferRope(int position) {
    const Operation& offered = instructions_[position].operation;
    const v1::Rope& rope = offered.node.rope();
    const ValueId x = Id(rope.x());
    const std::optional<int> matmul = MatmulWriting(x);
    // If the caller sees c, RoPE must start from c's rounded values, not from the accumulators.
    if (!matmul || values_.tensor(x)) return;

    Operation operation = instructions_[*matmul].operation;
    const auto first = FirstColumn(values_, x, kHeadAxes, Id(operation.node.matmul().c()), 1);
    if (!first || operation.fusion.rotation) return;
    operation.fusion.rotation = {
        .node = offered.sources.front(), .rope = rope, .first_column = *first};
    fuser_.Fuse({{*matmul, position}}, std::move(operation), "RoPE");
  }

  void OfferAppend(int position) {
    const Operation& offered = instructions_[position].operation;
    const v1::CacheAppend& append = offered.node.cache_append();
    const ValueId rows = Id(append.values());
    const std::optional<int> matmul = MatmulWriting(rows);
    // Likewise, a cache must not get more precise rows than the ones that the caller sees.
    if (!matmul || (values_.tensor(rows) && values_[rows].type != values_[append.cache()].type)) {
      return;
    }

    Operation operation = instructions_[*matmul].operation;
    MatmulFusion::Append fused = {.node = offered.sources.front(), .append = append};
    std::optional<int64_t> first =
        FirstColumn(values_, rows, kHeadAxes, Id(operation.node.matmul().c()), 1);
    if (const auto& rotation = operation.fusion.rotation; rotation && !first) {
      first = FirstColumn(values_, rows, kHeadAxes, Id(rotation->rope.y()), kHeadAxes);
      fused.first_column = rotation->first_column;
      fused.rotated = true;
    }
    if (!first) return;
    fused.first_column += *first;
    std::vector<MatmulFusion::Append>& appends = operation.fusion.appends;
    appends.insert(appends.begin(), std::move(fused));
    fuser_.Fuse({{*matmul, position}}, std::move(operation), "cache append");
  }

  // Here it is the matmul that is at `position`.
  void TakeNorm(int position) {
    const ValueId a = Id(instructions_[position].operation.node.matmul().a());
    const std::optional<int> writer = fuser_.writer(a);
    if (!writer || !IsPlainMatmul(position) || instructions_[position].operation.fusion.norm) {
      return;
    }
    const Instruction& offered = instructions_[*writer];
    if (!offered.Runs(v1::Node::kRmsNorm) && !offered.Runs(v1::Node::kLayerNorm)) return;

    const ValueId x = offered.reads.front();
    const ValueId y = offered.writes.front();
    const std::optional<MatmulFusion::Norm> norm = AsRowNorm(offered.operation.node, values_[x]);
    if (!norm || values_[x].type != values_[y].type || values_[a].dim(-1) != values_[y].dim(-1) ||
        FirstColumn(values_, a, 1, y, 1) != 0) {
      return;
    }
    std::optional<Dims> strides = ReshapedStrides(values_[x], values_[a].dims);
    if (!strides) return;

    Operation operation = instructions_[position].operation;
    operation.node.mutable_matmul()->set_a(
        values_.AddView(x, values_[a].dims, *std::move(strides)));
    operation.fusion.norm = norm;
    fuser_.Fuse({{position, *writer}}, std::move(operation),
                norm->centered ? "LayerNorm" : "RMSNorm");
  }

 private:
  // One side of a gated product: a range of a matmul's columns, as a matmul of its own.
  struct Factor {
    int position = 0;
    WeightValues weights;
  };

  bool JoinGatedSum(int position, const GatedSum& sum) {
    const ValueId result = instructions_[position].writes.front();
    const std::optional<Factor> gate = FactorOf(sum.gate, values_[result]);
    if (!gate) return false;
    Operation operation = instructions_[gate->position].operation;
    std::vector<int> members = {gate->position, position};

    if (sum.activation != Epilogue{}) {
      if (operation.epilogue.activation != Activation::kNone) return false;
      operation.epilogue = sum.activation;
      operation.epilogue.has_bias = operation.bias.has_value();
    }
    if (sum.up) {
      const std::optional<Factor> up = FactorOf(*sum.up, values_[result]);
      if (!up) return false;
      const Operation& other = instructions_[up->position].operation;
      if (other.epilogue.activation != Activation::kNone ||
          other.node.matmul().a() != operation.node.matmul().a()) {
        return false;
      }
      operation.fusion.up = up->weights;
      if (up->position != gate->position) members.push_back(up->position);
    }
    if (sum.residual) {
      const Dims& dims = values_[result].dims;
      operation.fusion.residual =
          values_.AddView(*sum.residual, dims, BroadcastStrides(values_[*sum.residual], dims));
    }

    v1::Matmul& matmul = *operation.node.mutable_matmul();
    matmul.set_c(result);
    matmul.set_b(gate->weights.b);
    if (gate->weights.scale) matmul.set_b_scale(*gate->weights.scale);
    if (gate->weights.zero_point) matmul.set_b_zero_point(*gate->weights.zero_point);
    operation.bias = gate->weights.bias;
    return fuser_.Fuse(members, std::move(operation), Describe(sum));
  }

  // Nothing unless `id` views such a range in all rows, with one element for each of `result`.
  std::optional<Factor> FactorOf(ValueId id, const Value& result) {
    const std::optional<int> position = MatmulWriting(id);
    const Value& part = values_[id];
    if (!position || part.dim(-1) != result.dim(-1) || RowCount(part) != RowCount(result)) {
      return std::nullopt;
    }
    const Operation& matmul = instructions_[*position].operation;
    const ValueId product = Id(matmul.node.matmul().c());
    const std::optional<int64_t> first = FirstColumn(values_, id, 1, product, 1);
    if (!first || !matmul.fusion.empty()) return std::nullopt;

    WeightValues weights = WeightsOf(matmul);
    const auto narrow = [&](ValueId& operand) {
      return Narrow(operand, *first, part.dim(-1), values_[product].dim(-1));
    };
    if (!narrow(weights.b)) return std::nullopt;
    for (std::optional<ValueId>* operand : {&weights.scale, &weights.zero_point, &weights.bias}) {
      if (operand->has_value() && !narrow(**operand)) return std::nullopt;
    }
    return Factor{.position = *position, .weights = weights};
  }

  // Replaces an operand that covers `all` columns by a view of `count` of them.
  bool Narrow(ValueId& operand, int64_t first, const Dim& count, const Dim& all) {
    const Value& value = values_[operand];
    if (count == all || value.dim(-1) == 1) return true;
    const Dim offset = first * value.stride(-1);
    if (value.dim(-1) != all || !FillsMultipleOf(1, value.type, offset)) return false;
    Dims dims = value.dims;
    dims.back() = count;
    operand = values_.AddView(operand, std::move(dims), value.strides, offset);
    return true;
  }

  std::optional<int> MatmulWriting(ValueId id) const {
    const std::optional<int> position = fuser_.writer(id);
    return position && IsPlainMatmul(*position) ? position : std::nullopt;
  }

  // The fused ops see a and c as they are stored, so neither may be scaled or quantized.
  bool IsPlainMatmul(int position) const {
    if (!instructions_[position].Runs(v1::Node::kMatmul)) return false;
    const v1::Matmul& matmul = instructions_[position].operation.node.matmul();
    return !matmul.has_a_scale() && !matmul.has_c_scale() &&
           HoldsAccumulators(values_[matmul.c()].type);
  }

  std::vector<Instruction>& instructions_;
  ValueTable& values_;
  Fuser fuser_;
};

}  // namespace

void FuseIntoMatmuls(SupportsFusion supports, Program& program) {
  MatmulFusionPass pass(supports, program);
  // Latest first, so that k's RoPE, which brings a cache append along, wins over q's.
  const auto for_each = [&](v1::Node::OpCase op, void (MatmulFusionPass::*visit)(int)) {
    for (auto position = static_cast<int>(program.instructions.size()); position-- > 0;) {
      if (program.instructions[position].Runs(op)) (pass.*visit)(position);
    }
  };
  // Gates come before norms, since the two matmuls of a gate can only take their norm together.
  for_each(v1::Node::kPointwise, &MatmulFusionPass::OfferPointwise);
  for_each(v1::Node::kRope, &MatmulFusionPass::OfferRope);
  for_each(v1::Node::kCacheAppend, &MatmulFusionPass::OfferAppend);
  for_each(v1::Node::kMatmul, &MatmulFusionPass::TakeNorm);
  program.EraseFused();
}

}  // namespace kernelwire
