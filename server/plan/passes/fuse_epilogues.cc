#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/epilogue.h"
#include "graph/ir/data_type.h"
#include "graph/ir/epilogue.h"
#include "server/plan/ir/dataflow.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {
namespace {

std::string Describe(const Epilogue& epilogue) {
  std::vector<std::string_view> parts;
  if (epilogue.has_bias) parts.emplace_back("bias");
  if (epilogue.activation != Activation::kNone) parts.push_back(NameOf(epilogue.activation));
  return absl::StrCat("fused: ", absl::StrJoin(parts, " + "));
}

// Matmul kernels saturate narrower types and integers, which a pointwise node does not.
bool TakesEpilogue(DataType type) { return IsFloat(type) && BitsOf(type) >= 16; }

// Whether `bias` holds one number per column of `product`.
bool IsRowVector(const Value& bias, const Value& product) {
  for (int axis = 0; axis < bias.rank() - 1; ++axis) {
    if (bias.dims[axis] != 1 && bias.strides[axis] != 0) return false;
  }
  return IsFloat(bias.type) && bias.dim(-1) == product.dim(-1);
}

// A fused matmul takes the place of the last instruction that it covers, where its bias is ready.
class EpiloguePass {
 public:
  explicit EpiloguePass(Program& program)
      : instructions_(program.instructions), values_(program.values), dataflow_(program) {}

  void FuseFrom(int position) {
    const Instruction& matmul = instructions_[position];
    if (!matmul.Runs(v1::Node::kMatmul) || matmul.operation.epilogue != Epilogue{}) return;
    if (matmul.operation.node.matmul().has_c_scale()) return;
    if (!IsFloat(FromProto(matmul.operation.node.compute_data_type()))) return;
    if (!TakesEpilogue(values_[matmul.writes.front()].type)) return;

    Instruction& fused = instructions_[FuseActivation(FuseBias(position))];
    if (fused.operation.epilogue != Epilogue{}) {
      fused.notes.push_back(Describe(fused.operation.epilogue));
    }
  }

 private:
  // Each returns where the matmul is afterwards.
  int FuseBias(int position) {
    const std::optional<int> next = Follower(position);
    if (!next) return position;
    const v1::Pointwise& add = instructions_[*next].operation.node.pointwise();
    if (add.mode() != v1::POINTWISE_MODE_ADD) return position;

    const ValueId product = instructions_[position].writes.front();
    const auto bias = static_cast<ValueId>(add.inputs(add.inputs(0) == product ? 1 : 0));
    const Value& row = values_[bias];
    if (!IsRowVector(row, values_[product])) return position;

    Operation& operation = instructions_[position].operation;
    operation.bias =
        row.rank() == 1 ? bias : values_.AddView(bias, {row.dim(-1)}, {row.stride(-1)});
    operation.epilogue.has_bias = true;
    return Merge(position, *next);
  }

  int FuseActivation(int position) {
    const std::optional<int> next = Follower(position);
    if (!next) return position;
    Operation& operation = instructions_[position].operation;
    const std::optional<Epilogue> epilogue =
        EpilogueFor(&instructions_[*next].operation.node.pointwise(), operation.epilogue.has_bias);
    if (!epilogue) return position;
    operation.epilogue = *epilogue;
    return Merge(position, *next);
  }

  // The pointwise instruction that is the only reader of the matmul's result, provided that the
  // matmul can move down to its position.
  std::optional<int> Follower(int position) const {
    const Instruction& matmul = instructions_[position];
    const ValueId product = matmul.writes.front();
    const std::optional<int> next = dataflow_.last_reader(product);
    if (!next || !dataflow_.IsSeenOnlyBy(1, product)) return std::nullopt;

    const Instruction& follower = instructions_[*next];
    if (!follower.Runs(v1::Node::kPointwise)) return std::nullopt;
    const Value& result = values_[follower.writes.front()];
    const bool fits =
        follower.operation.node.compute_data_type() == matmul.operation.node.compute_data_type() &&
        TakesEpilogue(result.type) && result.dims == values_[product].dims &&
        !dataflow_.IsUpdatedBetween(position, *next, matmul.reads);
    return fits ? next : std::nullopt;
  }

  int Merge(int position, int next) {
    Instruction& matmul = instructions_[position];
    Instruction& follower = instructions_[next];
    // The follower's instruction lives on with the matmul's operation in it.
    std::swap(matmul.operation, follower.operation);
    follower.Absorb(matmul);
    follower.operation.node.mutable_matmul()->set_c(follower.writes.front());
    return next;
  }

  std::vector<Instruction>& instructions_;
  ValueTable& values_;
  const Dataflow dataflow_;
};

}  // namespace

void FuseEpilogues(Program& program) {
  EpiloguePass pass(program);
  for (int position = 0; std::cmp_less(position, program.instructions.size()); ++position) {
    pass.FuseFrom(position);
  }
  program.EraseFused();
}

}  // namespace kernelwire
