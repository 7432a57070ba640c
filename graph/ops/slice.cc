#include <array>
#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"

namespace kernelwire {
namespace {

struct Cut {
  Dim begin;
  Dim size;
  int64_t step;
};

// A bound that is a number, a name or, failing both, `fallback`.
std::optional<Dim> Bound(const NodeContext& node, const std::string& field,
                         std::optional<int64_t> number, const std::string& name, const Dim& size,
                         const Dim& fallback) {
  if (name.empty()) return !number ? fallback : *number < 0 ? size + *number : Dim(*number);
  if (!number) return node.ParseDim(field + "_name", name);
  node.FailValue(field, *number, absl::StrCat("no number, as ", field, "_name is set"));
  return std::nullopt;
}

std::optional<Cut> CutOf(NodeContext& node, const std::string& field, const v1::Slice::Range& range,
                         const Dim& size) {
  const int64_t step = range.has_step() ? range.step() : 1;
  if (step < 1) {
    node.FailValue(field + ".step", step, "a positive number");
    return std::nullopt;
  }
  const std::string begin_field = field + ".begin";
  const std::string end_field = field + ".end";
  const std::optional<Dim> begin =
      Bound(node, begin_field, range.has_begin() ? std::optional(range.begin()) : std::nullopt,
            range.begin_name(), size, 0);
  const std::optional<Dim> end =
      Bound(node, end_field, range.has_end() ? std::optional(range.end()) : std::nullopt,
            range.end_name(), size, size);
  if (!begin || !end) return std::nullopt;

  // Only a named size may be 0.
  const Dim length = *end - *begin;
  if (!node.ExpectAtLeast(begin_field, begin_field + ", from the start,", *begin, 0) ||
      !node.ExpectAtMost(end_field, end_field, *end, size) ||
      !node.ExpectAtMost(begin_field, begin_field, *begin, length.constant() ? *end - 1 : *end)) {
    return std::nullopt;
  }
  const std::optional<Dim> count = length.CeilDividedBy(step);
  if (!count) {
    node.FailValue(field + ".step", step,
                   absl::StrCat("one that divides the named part of ", node.Spell(length)));
    return std::nullopt;
  }
  // A step that is never taken must not overflow the output's strides.
  return Cut{*begin, *count, *count == 1 ? 1 : step};
}

}  // namespace

void ResolveSlice(NodeContext& node) {
  v1::Slice& op = *node.proto().mutable_slice();
  const Arg input = node.Input("input");
  std::array<std::optional<Cut>, kMaxRank> cuts;
  bool is_valid = true;
  for (int i = 0; i < op.ranges_size(); ++i) {
    const std::string field = absl::StrCat("ranges[", i, "]");
    const std::optional<int> axis = node.Axis(field + ".axis", op.ranges(i).axis(), input);
    if (!axis) return;
    if (cuts[*axis]) {
      node.FailValue(field + ".axis", op.ranges(i).axis(), "at most one range for each axis");
      return;
    }
    cuts[*axis] = CutOf(node, field, op.ranges(i), input.dim(*axis));
    is_valid &= cuts[*axis].has_value();
  }
  if (!is_valid) return;

  op.clear_ranges();
  Dims dims = input->dims;
  Dims begins(dims.size(), 0);
  for (int axis = 0; axis < input.rank(); ++axis) {
    const std::optional<Cut>& cut = cuts[axis];
    if (!cut) continue;
    dims[axis] = cut->size;
    begins[axis] = cut->begin;
    v1::Slice::Range& range = *op.add_ranges();
    range.set_axis(axis);
    range.set_step(cut->step);
  }
  if (const Arg output = node.ProduceFrom(input, dims)) output->slice_begins = begins;
}

}  // namespace kernelwire
