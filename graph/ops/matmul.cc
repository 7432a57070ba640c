#include <algorithm>
#include <optional>

#include "graph/ir/data_type.h"
#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/sequences.h"

namespace kernelwire {
namespace {

// The batch dimensions of c: of each pair, the one that is a multiple of the other.
std::optional<Dims> BatchDims(const Arg& a, const Arg& b) {
  Dims dims;
  for (int back = std::max(a.rank(), b.rank()); back > 2; --back) {
    const Dim of_a = back <= a.rank() ? a.dim(-back) : 1;
    const Dim of_b = back <= b.rank() ? b.dim(-back) : 1;
    if (of_a.DividedBy(of_b)) {
      dims.push_back(of_a);
    } else if (of_b.DividedBy(of_a)) {
      dims.push_back(of_b);
    } else {
      return std::nullopt;
    }
  }
  return dims;
}

void ExpectStretchesOver(const NodeContext& node, const Arg& arg, const Dims& dims) {
  if (!arg) return;
  bool fits = arg->dims.size() <= dims.size();
  for (int back = 1; fits && back <= arg.rank(); ++back) {
    fits = dims[dims.size() - back].DividedBy(arg.dim(-back)).has_value();
  }
  if (!fits) node.FailDims(arg, absl::StrCat("dims that divide ", node.Spell(dims)));
}

void CheckScale(const NodeContext& node, std::string_view field, const Dims& dims) {
  node.ExpectFloat(node.Input(field));
  ExpectStretchesOver(node, node.Input(field), dims);
}

}  // namespace

void ResolveMatmul(NodeContext& node) {
  const Arg a = node.Input("a");
  const Arg b = node.Input("b");
  const DataType compute_type = FromProto(node.proto().compute_data_type());
  for (const Arg& arg : {a, b}) {
    if (IsInteger(compute_type) && IsFloat(arg->type)) {
      node.FailType(arg, absl::StrCat("an integer type, as the compute type is ", compute_type));
    }
    if (arg.rank() < 2) node.FailDims(arg, "at least 2 dimensions");
  }
  if (a.rank() < 2 || b.rank() < 2) return;
  if (b.rank() == 2) ExpectNotRagged(node, b);
  if (a.dim(-1) != b.dim(-2)) node.FailPair("inner dimensions", a, b);
  CheckScale(node, "a_scale", a->dims);
  CheckScale(node, "b_scale", b->dims);
  ExpectStretchesOver(node, node.Input("b_zero_point"), b->dims);

  std::optional<Dims> dims = BatchDims(a, b);
  if (!dims) {
    node.FailPair("batch dimensions, of which one must divide the other,", a, b);
    return;
  }
  dims->push_back(a.dim(-2));
  dims->push_back(b.dim(-1));
  CheckScale(node, "c_scale", *dims);
  node.Produce("c", *dims);
}

void ResolveGroupedMatmul(NodeContext& node) {
  const Arg a = node.Input("a");
  const Arg b = node.Input("b");
  const Arg groups = node.Input("groups");
  node.ExpectIndexType(groups);
  bool has_ranks = node.ExpectRank(a, 3, "[tokens, slots, k] or [tokens, 1, k]");
  has_ranks &= node.ExpectRank(b, 3, "[count, k, n]");
  has_ranks &= node.ExpectRank(groups, 2, "[tokens, slots]");
  if (!has_ranks) return;
  ExpectNotRagged(node, b);
  node.ExpectAtLeast("b", "count of matrices", b.dim(0), 1);
  if (a.dim(2) != b.dim(1)) node.FailPair("inner dimensions", a, b);
  if (a.dim(0) != groups.dim(0) || (a.dim(1) != 1 && a.dim(1) != groups.dim(1))) {
    node.FailPair("tokens or slots", a, groups);
  }
  node.ExpectDims(node.Input("bias"), {b.dim(0), b.dim(2)});
  CheckScale(node, "b_scale", b->dims);
  ExpectStretchesOver(node, node.Input("b_zero_point"), b->dims);
  node.Produce("c", {groups.dim(0), groups.dim(1), b.dim(2)});
}

}  // namespace kernelwire
