#pragma once

#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "base/swish_gate.h"
#include "kernelwire/v1/graph.pb.h"
#include "server/plan/ir/operation.h"
#include "server/plan/ir/value.h"

namespace kernelwire {

// A mixture of experts, as one operation:
//
//   weights, ids = top_k(logits), perhaps with a softmax of the weights
//   h            = gate(grouped_matmul(a, ids))
//   y            = sum over the slots of grouped_matmul(h, ids) * weights, + residual
//
// The top-k, the sum and the residual are optional. The operation's node is the first grouped
// matmul, and its chain has the other nodes in the order above. Its fusion may have an RMS norm
// of a. This is a view of those nodes.
struct ExpertBlock {
  using ValueOf = absl::FunctionRef<const Value&(int64_t)>;

  // Nothing if the pointwise nodes between the products are not a SwishGate.
  static std::optional<ExpertBlock> Of(const Operation& operation, ValueOf value_of);

  const v1::TopK* top_k = nullptr;
  bool softmax = false;
  const v1::Node* first = nullptr;
  SwishGate form;
  ValueId gate = 0;  // The gate's two inputs.
  ValueId up = 0;
  const v1::Node* second = nullptr;
  std::optional<ValueId> weights;  // Set if there is a sum.
  std::optional<ValueId> residual;
  ValueId y = 0;  // Without a sum, the second product's c.
};

}  // namespace kernelwire
