#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "base/epilogue.h"
#include "graph/ir/graph.h"
#include "kernelwire/v1/graph.pb.h"
#include "server/plan/ir/matmul_fusion.h"
#include "server/plan/ir/value.h"

namespace kernelwire {

// The most that fusion puts into one pointwise operation.
inline constexpr int kMaxChainNodes = 16;
inline constexpr int kMaxChainInputs = 6;

// A node and whatever was fused into it. Operand fields hold ValueIds.
struct Operation {
  v1::Node node;
  std::vector<NodeId> sources;  // The graph's nodes that it covers, its own first.

  // For a matmul: the fused bias and activation. Its `c` is then the output of the last fused node.
  // The bias holds one element per column of c, in its last dimension.
  Epilogue epilogue;
  std::optional<ValueId> bias;
  // Always empty for a lowering that sets neither Lowering::takes_fusion nor also_fuses.
  MatmulFusion fusion;

  // For a pointwise node: the earlier pointwise nodes fused into it, in order. Their outputs have
  // no storage and no other reader. All have the same compute type as `node`.
  // For a dynamic quantize: the pointwise nodes that compute its scales.
  std::vector<v1::Node> chain;
};

// An optional operand field as a value: Optional(norm.has_bias(), norm.bias()).
inline std::optional<ValueId> Optional(bool is_set, int64_t operand) {
  return is_set ? std::optional(static_cast<ValueId>(operand)) : std::nullopt;
}

// `operation` must be a matmul.
WeightValues WeightsOf(const Operation& operation);

// A LayerNorm or RMSNorm of `x`, if it works along the last dimension and yields nothing but y.
std::optional<MatmulFusion::Norm> AsRowNorm(const v1::Node& node, const Value& x);

// The name that `explain` prints. Empty for no activation.
std::string_view NameOf(Activation activation);

}  // namespace kernelwire
