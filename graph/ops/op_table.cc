#include "graph/ops/op_table.h"

#include "graph/ops/node_context.h"
#include "graph/validate/draft.h"

namespace kernelwire {

OpRule RuleOf(const v1::Node& node) {
  switch (node.op_case()) {
    case v1::Node::kMatmul:
      return {ResolveMatmul, Computes::kInAnyType};
    case v1::Node::kGroupedMatmul:
      return {ResolveGroupedMatmul, Computes::kInFloat};
    case v1::Node::kAttention:
      return {ResolveAttention, Computes::kInFloat};
    case v1::Node::kMergeAttention:
      return {ResolveMergeAttention, Computes::kInFloat};
    case v1::Node::kPointwise:
      return {ResolvePointwise};
    case v1::Node::kLayerNorm:
      return {ResolveLayerNorm, Computes::kInFloat};
    case v1::Node::kRmsNorm:
      return {ResolveRmsNorm, Computes::kInFloat};
    case v1::Node::kSoftmax:
      return {ResolveSoftmax, Computes::kInFloat};
    case v1::Node::kReduce:
      return {ResolveReduce};
    case v1::Node::kArgmax:
      return {ResolveArgmax};
    case v1::Node::kTopK:
      return {ResolveTopK};
    case v1::Node::kCumsum:
      return {ResolveCumsum};
    case v1::Node::kReshape:
      return {.resolve = ResolveReshape, .is_view = true};
    case v1::Node::kTranspose:
      return {.resolve = ResolveTranspose, .is_view = true};
    case v1::Node::kSlice:
      return {.resolve = ResolveSlice, .is_view = true};
    case v1::Node::kBroadcast:
      return {.resolve = ResolveBroadcast, .is_view = true};
    case v1::Node::kIota:
      return {ResolveIota};
    case v1::Node::kConcatenate:
      return {ResolveConcatenate};
    case v1::Node::kGather:
      return {ResolveGather};
    case v1::Node::kRope:
      return {ResolveRope, Computes::kInFloat};
    case v1::Node::kCacheAppend:
      return {ResolveCacheAppend};
    case v1::Node::kSample:
      return {ResolveSample, Computes::kInFloat};
    case v1::Node::kQuantize:
      return {ResolveQuantize, Computes::kInFloat};
    case v1::Node::kDequantize:
      return {ResolveDequantize, Computes::kInFloat};
    case v1::Node::OP_NOT_SET:
      break;
  }
  return {};
}

v1::Node ResolveNode(int index, Draft& draft) {
  v1::Node node = draft.graph().nodes(index);
  node.clear_name();
  node.clear_compute_data_type();
  const OpRule rule = RuleOf(node);
  NodeContext context(index, node, draft);
  if (rule.computes != Computes::kAsItsRuleSays) context.UseComputeType(rule.computes);
  if (!context.IsReady()) return node;
  rule.resolve(context);
  if (node.compute_data_type() == v1::DATA_TYPE_UNSPECIFIED) context.UseExactComputeType();
  return node;
}

}  // namespace kernelwire
