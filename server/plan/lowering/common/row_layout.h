#pragma once

#include <bitset>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// Presents an op's operands to the row-wise kernels, as views in which the axes that the op works
// along (a softmax's axis, say) are flattened into the last dimension. It copies an operand only if
// no strides can express that view.
class RowLayout {
 public:
  using Axes = std::bitset<kMaxRank>;

  // For an op that works along `along` of the value x.
  RowLayout(ValueId x, Axes along, VariantBuilder& builder);

  Dim rows() const { return Volume(kept_dims_); }
  const Dim& length() const { return length_; }

  // An input that broadcasts to x.
  absl::StatusOr<std::optional<ValueId>> Input(std::optional<ValueId> id, std::string_view name);
  // An input with one element, or one for each row.
  absl::StatusOr<std::optional<ValueId>> RowInput(std::optional<ValueId> id, std::string_view name);
  // An output with x's dimensions.
  ValueId Output(ValueId id, std::string_view name);
  // An output with one element for each row, with or without x's other axes as size 1.
  std::optional<ValueId> RowOutput(std::optional<ValueId> id, std::string_view name);
  // An output of whole bytes in row-major order, whatever its dimensions.
  std::optional<ValueId> ContiguousOutput(std::optional<ValueId> id, std::string_view name);
  // Workspace with `length` elements for each row.
  ValueId Temporary(DataType type, int64_t length);
  // Workspace with `each` elements for each part of each row, if the rows of the input `x` are so
  // few that they should be split to occupy the device.
  std::optional<ValueId> PartResults(ValueId x, DataType type, int each = 1);

  // Adds the steps that copy temporaries to the outputs. Call it after adding the op's own steps.
  absl::Status Finish();

 private:
  Dims RowDims(const Dim& length) const;
  std::optional<ValueId> ViewAsRows(ValueId id);
  ValueId TemporaryInRowOrder(DataType type, const Dims& dims);
  ValueId Redirect(ValueId output, ValueId temporary, std::string_view name);

  VariantBuilder& builder_;
  Dims dims_;
  Axes along_;
  Dims kept_dims_;
  Dim length_ = 1;
  std::vector<std::pair<ValueId, ValueId>> deliveries_;  // From a temporary to an output.
};

}  // namespace kernelwire
