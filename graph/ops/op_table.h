#pragma once

#include <cstdint>

#include "kernelwire/v1/graph.pb.h"

namespace kernelwire {

class Draft;
class NodeContext;

// When an op needs a compute type, from its node or its graph.
enum class Computes : uint8_t {
  kAsItsRuleSays,  // Never, if it only moves or compares data.
  kInFloat,
  kInAnyType,
};

// What validation knows about an op, beyond the operand marks on its message.
struct OpRule {
  // Checks the node, fills in its defaults and produces its outputs.
  void (*resolve)(NodeContext& node) = nullptr;
  Computes computes = Computes::kAsItsRuleSays;
  bool is_view = false;  // Its output may share its input's storage.
};

// For a node that has an op.
OpRule RuleOf(const v1::Node& node);

// Node `index` as Graph::nodes() promises it, but still with uids, unless it adds faults. Its
// outputs are resolved in `draft`, as far as faults allow.
v1::Node ResolveNode(int index, Draft& draft);

void ResolveArgmax(NodeContext& node);
void ResolveAttention(NodeContext& node);
void ResolveBroadcast(NodeContext& node);
void ResolveCacheAppend(NodeContext& node);
void ResolveConcatenate(NodeContext& node);
void ResolveCumsum(NodeContext& node);
void ResolveDequantize(NodeContext& node);
void ResolveGather(NodeContext& node);
void ResolveGroupedMatmul(NodeContext& node);
void ResolveIota(NodeContext& node);
void ResolveLayerNorm(NodeContext& node);
void ResolveMatmul(NodeContext& node);
void ResolveMergeAttention(NodeContext& node);
void ResolvePointwise(NodeContext& node);
void ResolveQuantize(NodeContext& node);
void ResolveReduce(NodeContext& node);
void ResolveReshape(NodeContext& node);
void ResolveRmsNorm(NodeContext& node);
void ResolveRope(NodeContext& node);
void ResolveSample(NodeContext& node);
void ResolveSlice(NodeContext& node);
void ResolveSoftmax(NodeContext& node);
void ResolveTopK(NodeContext& node);
void ResolveTranspose(NodeContext& node);

}  // namespace kernelwire
