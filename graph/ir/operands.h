#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire {

// One tensor that a node reads or writes.
struct Operand {
  std::string_view field;  // "a".
  int index = -1;          // In a repeated field.
  v1::OperandRole role = v1::OPERAND_ROLE_UNSPECIFIED;
  int64_t tensor = 0;  // A uid, or a TensorId in the nodes of a Graph.

  bool is_output() const {
    return role == v1::OPERAND_ROLE_OUTPUT || role == v1::OPERAND_ROLE_OPTIONAL_OUTPUT;
  }
  // "a", or "inputs[1]".
  std::string path() const;
};

// The operands that are set, in field order.
std::vector<Operand> OperandsOf(const v1::Node& node);
// How many tensors its repeated fields name.
int64_t CountListedOperands(const v1::Node& node);
// The fields that must name a tensor and do not.
std::vector<std::string_view> MissingOperandsOf(const v1::Node& node);
void RenumberOperands(v1::Node& node, absl::FunctionRef<int64_t(int64_t)> renumber);

// "layer_norm".
std::string_view OpName(const v1::Node& node);

}  // namespace kernelwire
