#include "server/plan/lowering/common/item_lowering.h"

#include <algorithm>
#include <vector>

#include "graph/ir/operands.h"

namespace kernelwire {
namespace {

const Value& OutputOf(const Operation& operation, const VariantBuilder& builder) {
  const std::vector<Operand> operands = OperandsOf(operation.node);
  return builder.value(std::ranges::find_if(operands, &Operand::is_output)->tensor);
}

}  // namespace

absl::Status SupportsOutputLayout(const Operation& operation, const VariantBuilder& builder) {
  const Value& output = OutputOf(operation, builder);
  if (!IsSubByte(output.type) || output.IsContiguous()) return absl::OkStatus();
  return Decline("an output of type ", output.type, " must be contiguous row-major");
}

absl::Status SupportsWholeBytes(const Operation& operation, const VariantBuilder& builder) {
  const DataType type = OutputOf(operation, builder).type;
  if (!IsSubByte(type)) return absl::OkStatus();
  return Decline("it writes types of 8 bits or more, not ", type);
}

bool NeedsDouble(const v1::Node& node, const Value& input, const Value& output) {
  const auto is_wide = [](DataType type) { return BitsOf(type) == 64 || type == DataType::kInt32; };
  return node.compute_data_type() == v1::DATA_TYPE_FLOAT64 || is_wide(input.type) ||
         is_wide(output.type);
}

}  // namespace kernelwire
