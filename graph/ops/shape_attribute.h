#pragma once

#include <optional>

#include "graph/ops/node_context.h"

namespace kernelwire {

// Takes the `dims` and `dim_names` out of a reshape or a broadcast, and gives them as one list.
template <typename Op>
std::optional<Dims> TakeShapeAttribute(const NodeContext& node, Op& op) {
  if (op.dims().empty()) {
    node.Fail(Reason::kAttributeNotSet, "dims", "dims is not set");
    return std::nullopt;
  }
  if (op.dims_size() > kMaxRank) {
    node.FailValue("dims", absl::StrCat("of rank ", op.dims_size()),
                   absl::StrCat("at most ", kMaxRank));
    return std::nullopt;
  }
  if (!op.dim_names().empty() && op.dim_names_size() != op.dims_size()) {
    node.FailValue("dim_names", absl::StrCat("of rank ", op.dim_names_size()),
                   absl::StrCat("none, or one for each of the ", op.dims_size(), " dims"));
    return std::nullopt;
  }
  Dims dims(op.dims().begin(), op.dims().end());
  for (int axis = 0; axis < op.dim_names_size(); ++axis) {
    if (op.dim_names(axis).empty()) continue;
    const std::optional<Dim> dim =
        node.ParseDim(absl::StrCat("dim_names[", axis, "]"), op.dim_names(axis));
    if (!dim) return std::nullopt;
    dims[axis] = *dim;
  }
  op.clear_dims();
  op.clear_dim_names();
  return dims;
}

}  // namespace kernelwire
