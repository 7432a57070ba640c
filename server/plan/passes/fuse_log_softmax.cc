#include "server/plan/passes/fuse_log_softmax.h"

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "server/plan/ir/dataflow.h"

namespace kernelwire {
namespace {

class LogSoftmaxPass {
 public:
  explicit LogSoftmaxPass(Program& program)
      : instructions_(program.instructions), values_(program.values), dataflow_(program) {}

  void Offer(int position) {
    if (!instructions_[position].Runs(v1::Node::kPointwise)) return;
    const v1::Node& last = instructions_[position].operation.node;
    const v1::Pointwise& result = last.pointwise();
    const bool adds = result.mode() == v1::POINTWISE_MODE_ADD;
    if ((!adds && result.mode() != v1::POINTWISE_MODE_SUB) || !ComputesInFloat(last)) return;
    compute_ = last.compute_data_type();
    if (!Fuse(position, result.inputs(0), result.inputs(1), adds) && adds) {
      Fuse(position, result.inputs(1), result.inputs(0), adds);
    }
  }

 private:
  static bool ComputesInFloat(const v1::Node& node) {
    return node.compute_data_type() == v1::DATA_TYPE_FLOAT32 ||
           node.compute_data_type() == v1::DATA_TYPE_FLOAT64;
  }

  // `other` is the result's operand besides log_total.
  bool Fuse(int position, int64_t other, int64_t log_total, bool adds) {
    members_.clear();
    const v1::Pointwise* log = TakePointwise(log_total, v1::POINTWISE_MODE_LOG, 1);
    const v1::Reduce* sum = log ? TakeReduce(log->inputs(0), v1::REDUCE_MODE_SUM, 1) : nullptr;
    const v1::Pointwise* exp = sum ? TakePointwise(sum->x(), v1::POINTWISE_MODE_EXP, 1) : nullptr;
    const v1::Pointwise* shift =
        exp ? TakePointwise(exp->inputs(0), v1::POINTWISE_MODE_SUB, adds ? 1 : 2) : nullptr;
    const v1::Reduce* max =
        shift ? TakeReduce(shift->inputs(1), v1::REDUCE_MODE_MAX, adds ? 2 : 1) : nullptr;
    if (max == nullptr || max->x() != shift->inputs(0) || max->axes(0) != sum->axes(0) ||
        other != (adds ? max->y() : shift->output())) {
      return false;
    }
    const auto x = static_cast<ValueId>(WithoutWidening(max->x()));
    Instruction& last = instructions_[position];
    const int64_t y = last.operation.node.pointwise().output();
    if (!IsFloat(values_[x].type) || !IsFloat(values_[y].type) || values_[x].ragged ||
        values_[x].constant_code || values_[y].dims != values_[other].dims ||
        dataflow_.IsUpdatedBetween(members_.back(), position, {{x}})) {
      return false;
    }

    v1::Node fused;
    fused.set_compute_data_type(compute_);
    fused.mutable_softmax()->set_x(x);
    fused.mutable_softmax()->set_y(y);
    fused.mutable_softmax()->set_axis(max->axes(0));
    for (const int member : members_) last.Absorb(instructions_[member]);
    last.reads = {x};
    last.operation.chain = {std::exchange(last.operation.node, std::move(fused))};
    last.notes.emplace_back(adds ? "fused: log-sum-exp" : "fused: log-softmax");
    return true;
  }

  int64_t WithoutWidening(int64_t x) {
    const v1::Pointwise* cast = TakePointwise(x, v1::POINTWISE_MODE_CAST, 2);
    if (cast == nullptr) return x;
    if (IsHalf(values_[cast->inputs(0)].type) && values_[x].type == DataType::kFloat32) {
      return cast->inputs(0);
    }
    members_.pop_back();
    return x;
  }

  // Makes the producer of `id` a member, if `fits` its node and the pattern has all its reads.
  template <typename Fits>
  const v1::Node* Take(int64_t id, int reads, Fits fits) {
    const std::optional<int> position = dataflow_.producer(static_cast<ValueId>(id));
    if (!position || !IsFloat(values_[id].type) ||
        !dataflow_.IsSeenOnlyBy(reads, static_cast<ValueId>(id))) {
      return nullptr;
    }
    const Instruction& producer = instructions_[*position];
    if (producer.kind != Instruction::Kind::kKernel || !fits(producer.operation.node))
      return nullptr;
    members_.push_back(*position);
    return &producer.operation.node;
  }

  const v1::Pointwise* TakePointwise(int64_t id, v1::PointwiseMode mode, int reads) {
    const v1::Node* node = Take(id, reads, [&](const v1::Node& each) {
      return each.pointwise().mode() == mode && each.compute_data_type() == compute_;
    });
    return node == nullptr ? nullptr : &node->pointwise();
  }

  const v1::Reduce* TakeReduce(int64_t id, v1::ReduceMode mode, int reads) {
    const v1::Node* node = Take(id, reads, [&](const v1::Node& each) {
      const v1::Reduce& reduce = each.reduce();
      return reduce.mode() == mode && reduce.axes_size() == 1 && reduce.keep_dims() &&
             each.compute_data_type() == compute_;
    });
    return node == nullptr ? nullptr : &node->reduce();
  }

  std::vector<Instruction>& instructions_;
  const ValueTable& values_;
  const Dataflow dataflow_;
  v1::DataType compute_ = v1::DATA_TYPE_UNSPECIFIED;
  std::vector<int> members_;  // From the last backwards.
};

}  // namespace

void FuseLogSoftmax(Program& program) {
  LogSoftmaxPass pass(program);
  for (int position = 0; std::cmp_less(position, program.instructions.size()); ++position) {
    pass.Offer(position);
  }
  program.EraseFused();
}

}  // namespace kernelwire
