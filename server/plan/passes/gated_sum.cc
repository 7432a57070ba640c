#include "server/plan/passes/gated_sum.h"

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "graph/ir/epilogue.h"

namespace kernelwire {
namespace {

// The exact GELU is matched here, and not by FuseEpilogues, because cuBLASLt lacks it.
std::optional<Epilogue> ActivationOf(const v1::Pointwise& node) {
  if (node.mode() == v1::POINTWISE_MODE_GELU) return Epilogue{.activation = Activation::kGelu};
  return EpilogueFor(&node, /*has_bias=*/false);
}

// A recursive descent from the operation's result towards its inputs.
class Reader {
 public:
  explicit Reader(const Operation& operation) : operation_(operation) {}

  std::vector<GatedSum> Accumulators(ValueId id) const {
    std::vector<GatedSum> accumulators = Products(id);
    for (const auto [term, residual] : BothOrders(id, v1::POINTWISE_MODE_ADD)) {
      if (Producer(residual) != nullptr) continue;
      for (GatedSum& sum : Products(term)) {
        sum.residual = residual;
        accumulators.push_back(sum);
      }
    }
    return accumulators;
  }

 private:
  std::vector<GatedSum> Products(ValueId id) const {
    if (const std::optional<GatedSum> activated = Activated(id)) return {*activated};
    std::vector<GatedSum> products;
    for (const auto [factor, up] : BothOrders(id, v1::POINTWISE_MODE_MUL)) {
      std::optional<GatedSum> product = Activated(factor);
      if (!product || Producer(up) != nullptr) continue;
      product->up = up;
      products.push_back(*product);
    }
    return products;
  }

  std::optional<GatedSum> Activated(ValueId id) const {
    const v1::Pointwise* node = Producer(id);
    if (node == nullptr) return GatedSum{.gate = id};
    if (const std::optional<Epilogue> activation = ActivationOf(*node)) {
      const auto x = static_cast<ValueId>(node->inputs(0));
      if (Producer(x) == nullptr) return GatedSum{.gate = x, .activation = *activation};
    }
    for (const auto [x, factor] : BothOrders(id, v1::POINTWISE_MODE_MUL)) {
      const v1::Pointwise* sigmoid = Producer(factor);
      if (sigmoid != nullptr && sigmoid->mode() == v1::POINTWISE_MODE_SIGMOID &&
          sigmoid->inputs(0) == x && Producer(x) == nullptr) {
        return GatedSum{.gate = x, .activation = {.activation = Activation::kSwish}};
      }
    }
    return std::nullopt;
  }

  // The two inputs of the node that computes `id`, either way round, if that node has this mode.
  std::vector<std::array<ValueId, 2>> BothOrders(ValueId id, v1::PointwiseMode mode) const {
    const v1::Pointwise* node = Producer(id);
    if (node == nullptr || node->mode() != mode) return {};
    const auto first = static_cast<ValueId>(node->inputs(0));
    const auto second = static_cast<ValueId>(node->inputs(1));
    return {{first, second}, {second, first}};
  }

  // Null for an input of the operation.
  const v1::Pointwise* Producer(ValueId id) const {
    if (operation_.node.pointwise().output() == id) return &operation_.node.pointwise();
    for (const v1::Node& node : operation_.chain) {
      if (node.pointwise().output() == id) return &node.pointwise();
    }
    return nullptr;
  }

  const Operation& operation_;
};

}  // namespace

std::vector<GatedSum> ReadAsGatedSums(const Operation& operation) {
  return Reader(operation).Accumulators(static_cast<ValueId>(operation.node.pointwise().output()));
}

}  // namespace kernelwire
