#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "graph/ir/dim.h"
#include "graph/ir/operands.h"
#include "graph/ir/tensor_info.h"
#include "graph/ops/op_table.h"
#include "graph/validate/fault_list.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire {

// An operand and its tensor. False if the operand is not set.
struct Arg {
  const Operand* operand = nullptr;
  TensorInfo* info = nullptr;

  explicit operator bool() const { return info != nullptr; }
  TensorInfo* operator->() const { return info; }
  int rank() const { return static_cast<int>(info->dims.size()); }
  // Negative axes count from the end.
  const Dim& dim(int axis) const { return info->dims[axis < 0 ? rank() + axis : axis]; }
};

// What an op's rule works with. Every check adds a fault when it fails, returns whether it passed,
// and passes for an operand that is not set. A `field` is one of the op's.
class NodeContext {
 public:
  // `node` is a copy of node `index`, for the rule to fill in.
  NodeContext(int index, v1::Node& node, Draft& draft);

  // Whether it has the operands that it must have, and its inputs are resolved.
  bool IsReady() const;
  v1::Node& proto() const { return node_; }

  Arg Input(std::string_view field) const;
  std::vector<Arg> Inputs(std::string_view field) const;
  // Resolves an output. Where its descriptor has no type it gets `type`, or the graph's default.
  Arg Produce(std::string_view field, Dims dims, DataType type = DataType::kUnset);
  // The same for an op that only moves the elements of `source`, whose type is kept unless float.
  Arg ProduceFrom(const Arg& source, Dims dims);

  // Takes the node's compute type, or the graph's, which is widened for float64 inputs.
  void UseComputeType(Computes computes);
  // Takes a type that holds every input exactly: int64, float32 or float64.
  void UseExactComputeType();
  bool HasFloatInput() const;

  // Each returns false. Messages get the node's label and the op's name in front.
  bool Fail(Reason reason, std::string_view field, std::string_view message) const;
  // `axis is 3; expected ...`, with the reason INVALID_VALUE.
  bool FailValue(std::string_view field, const absl::AlphaNum& value,
                 std::string_view expected) const;
  // `a "x" is [4, 8]; expected ...`, and the same with its type.
  bool FailDims(const Arg& arg, std::string_view expected) const;
  bool FailType(const Arg& arg, std::string_view expected) const;
  // `<what> differ: a "x" is [4, 8], b "w" is [7, 16]`.
  bool FailPair(std::string_view what, const Arg& first, const Arg& second) const;

  bool ExpectFloat(const Arg& arg) const;
  bool ExpectIndexType(const Arg& arg) const;
  bool ExpectType(const Arg& arg, DataType type) const;
  // `layout` names the dimensions: "[batch, max_pages]".
  bool ExpectRank(const Arg& arg, int rank, std::string_view layout) const;
  bool ExpectDims(const Arg& arg, const Dims& dims) const;
  bool ExpectOneOr(const Arg& arg, const Dims& dims) const;  // [1], or `dims`.
  bool ExpectBroadcastsTo(const Arg& arg, const Dims& dims) const;
  bool ExpectFinite(std::string_view field, double value) const;
  // If the answer depends on the sizes, each call checks it.
  bool ExpectAtLeast(std::string_view field, std::string_view what, const Dim& value,
                     const Dim& least);
  bool ExpectAtMost(std::string_view field, std::string_view what, const Dim& value,
                    const Dim& most);

  // An axis of `arg`, made non-negative.
  std::optional<int> Axis(std::string_view field, int axis, const Arg& arg) const;
  // An attribute written with dimension names.
  std::optional<Dim> ParseDim(std::string_view field, std::string_view text) const;

  bool IsGraphInput(const Arg& arg) const;
  TensorInfo& tensor(TensorId id) const;
  std::string Spell(const Dim& dim) const;
  std::string Spell(const Dims& dims) const;
  std::string Label(const Arg& arg) const;  // `a "x"`.

 private:
  bool HasInput(bool (*matches)(DataType)) const;
  bool Require(const Dim& slack, std::string_view field, std::string_view what, const Dim& value,
               std::string_view relation, const Dim& bound);

  int index_;
  v1::Node& node_;
  Draft& draft_;
  std::span<const Operand> operands_;
  FaultScope faults_;
};

}  // namespace kernelwire
