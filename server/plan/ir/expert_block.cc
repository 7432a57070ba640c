#include "server/plan/ir/expert_block.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "base/element.h"

namespace kernelwire {
namespace {

// The input of a binary node that is not `known`.
ValueId OtherInput(const v1::Node& node, int64_t known) {
  const auto& inputs = node.pointwise().inputs();
  return static_cast<ValueId>(inputs[inputs[0] == known ? 1 : 0]);
}

// Steps back from a gate's result to its inputs, and notes the constants on the way.
class GateReader {
 public:
  GateReader(std::span<const v1::Node> nodes, ExpertBlock::ValueOf value_of)
      : nodes_(nodes), value_of_(value_of) {}

  bool Read(ExpertBlock& block) const {
    const v1::Pointwise& product = nodes_.back().pointwise();
    if (product.mode() != v1::POINTWISE_MODE_MUL) return false;
    const int side = Producer(product.inputs(0), v1::POINTWISE_MODE_SWISH) != nullptr ? 0 : 1;
    const v1::Pointwise* swish = Producer(product.inputs(side), v1::POINTWISE_MODE_SWISH);
    if (swish == nullptr) return false;

    SwishGate& form = block.form;
    if (swish->has_swish_beta()) form.beta = static_cast<float>(swish->swish_beta());
    block.gate = Undo(swish->inputs(0), v1::POINTWISE_MODE_MIN, form.gate_limit);
    block.up = Undo(product.inputs(1 - side), v1::POINTWISE_MODE_ADD, form.up_offset);
    const v1::Pointwise* clamp = Producer(block.up, v1::POINTWISE_MODE_RELU);
    if (clamp != nullptr && clamp->relu_slope() == 0) {
      form.up_lower = static_cast<float>(clamp->relu_lower_clip());
      if (clamp->has_relu_upper_clip())
        form.up_upper = static_cast<float>(clamp->relu_upper_clip());
      block.up = static_cast<ValueId>(clamp->inputs(0));
    }
    return Producer(block.gate) == nullptr && Producer(block.up) == nullptr;
  }

 private:
  const v1::Pointwise* Producer(int64_t id) const {
    const auto node = std::ranges::find(
        nodes_, id, [](const v1::Node& each) { return each.pointwise().output(); });
    return node == nodes_.end() ? nullptr : &node->pointwise();
  }

  const v1::Pointwise* Producer(int64_t id, v1::PointwiseMode mode) const {
    const v1::Pointwise* node = Producer(id);
    return node != nullptr && node->mode() == mode ? node : nullptr;
  }

  // x, if `id` is mode(x, constant), and otherwise `id`.
  ValueId Undo(int64_t id, v1::PointwiseMode mode, float& constant) const {
    if (const v1::Pointwise* node = Producer(id, mode)) {
      for (const int side : {0, 1}) {
        const Value& operand = value_of_(node->inputs(side));
        if (!operand.constant_code) continue;
        constant = Decode<float>(operand.type, *operand.constant_code);
        return static_cast<ValueId>(node->inputs(1 - side));
      }
    }
    return static_cast<ValueId>(id);
  }

  std::span<const v1::Node> nodes_;
  ExpertBlock::ValueOf value_of_;
};

}  // namespace

std::optional<ExpertBlock> ExpertBlock::Of(const Operation& operation, ValueOf value_of) {
  const std::span<const v1::Node> nodes = operation.chain;
  const auto gate = std::ranges::find_if(nodes, &v1::Node::has_pointwise);
  const auto second = std::ranges::find_if(nodes, &v1::Node::has_grouped_matmul);
  if (second == nodes.end()) return std::nullopt;

  ExpertBlock block = {.top_k = nodes.front().has_top_k() ? &nodes.front().top_k() : nullptr,
                       .softmax = std::ranges::any_of(nodes, &v1::Node::has_softmax),
                       .first = &operation.node,
                       .second = &*second,
                       .y = static_cast<ValueId>(second->grouped_matmul().c())};
  if (!GateReader({gate, second}, value_of).Read(block)) return std::nullopt;
  for (const v1::Node& node : std::span(second + 1, nodes.end())) {
    if (node.has_reduce()) {
      block.y = static_cast<ValueId>(node.reduce().y());
    } else {
      (block.weights ? block.residual : block.weights) = OtherInput(node, block.y);
      block.y = static_cast<ValueId>(node.pointwise().output());
    }
  }
  return block;
}

}  // namespace kernelwire
