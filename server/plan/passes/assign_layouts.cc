#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/validate/fault.h"
#include "server/plan/ir/dataflow.h"
#include "server/plan/ir/strides.h"
#include "server/plan/lowering/common/copies.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {
namespace {

// Where the elements of a view's output lie among those of its input.
struct Layout {
  Dims strides;
  Dim offset;
};

bool IsView(const Instruction& instruction) {
  return instruction.Runs(v1::Node::kReshape) || instruction.Runs(v1::Node::kTranspose) ||
         instruction.Runs(v1::Node::kSlice) || instruction.Runs(v1::Node::kBroadcast);
}

Layout SliceLayout(const v1::Slice& slice, const Value& input, const TensorInfo& output) {
  Layout layout = {.strides = input.strides};
  for (int axis = 0; axis < input.rank(); ++axis) {
    layout.offset = layout.offset + output.slice_begins[axis] * input.strides[axis];
  }
  for (const v1::Slice::Range& range : slice.ranges()) {
    layout.strides[range.axis()] = input.strides[range.axis()] * range.step();
  }
  return layout;
}

// Nothing if no strides express the view, which happens only when reshaping a non-contiguous input.
std::optional<Layout> LayoutOf(const v1::Node& node, const Value& input, const TensorInfo& output) {
  if (node.has_slice()) return SliceLayout(node.slice(), input, output);
  if (node.has_broadcast()) return Layout{.strides = BroadcastStrides(input, output.dims)};
  if (node.has_transpose()) {
    Layout layout;
    for (const int axis : node.transpose().permutation()) {
      layout.strides.push_back(input.stride(axis));
    }
    return layout;
  }
  std::optional<Dims> strides = ReshapedStrides(input, output.dims);
  if (!strides) return std::nullopt;
  return Layout{.strides = *std::move(strides)};
}

// The multiplier under which ragged offsets name the same rows of `value` with other strides.
std::optional<int64_t> RaggedMultiplier(const Value& value, int64_t multiplier,
                                        const Dims& strides) {
  if (strides[0] == value.strides[0]) return multiplier;
  const std::optional<Dim> rescaled = (strides[0] * multiplier).DividedBy(value.strides[0]);
  if (!rescaled || *rescaled == 0) return std::nullopt;
  return rescaled->constant();
}

class LayoutPass {
 public:
  LayoutPass(const Graph& graph, Program& program)
      : graph_(graph), program_(program), values_(program.values), dataflow_(program) {}

  absl::Status Run() {
    std::vector<Instruction> instructions = std::exchange(program_.instructions, {});
    program_.instructions.reserve(instructions.size());
    for (Instruction& instruction : instructions) {
      if (IsView(instruction)) {
        ABSL_RETURN_IF_ERROR(Place(std::move(instruction)));
      } else {
        program_.instructions.push_back(std::move(instruction));
      }
    }
    values_.Realign();
    return absl::OkStatus();
  }

 private:
  absl::Status Place(Instruction view) {
    const NodeId node = view.operation.sources.front();
    const ValueId input = view.reads.front();
    const ValueId output = view.writes.front();

    std::optional<Layout> layout =
        LayoutOf(view.operation.node, values_[input], graph_.tensors()[output]);
    if (!layout) {
      constexpr std::string_view kWhy = "no strides give the input's elements these dimensions";
      std::optional<Dims> strides = ReshapedStrides(values_[output], values_[input].dims);
      if (!strides) return CopyThroughTemporary(view, kWhy);
      return Copy(node, input, values_.AddView(output, values_[input].dims, *strides), kWhy);
    }
    if (layout->offset.valid() && !FillsMultipleOf(1, values_[input].type, layout->offset)) {
      return CopyThroughTemporary(view, "the slice does not start on a byte");
    }

    if (CanWriteThrough(input, *layout, output)) {
      values_.MoveToTensor(values_.storage(input), output);
      view.notes.emplace_back("its input is written straight into the output");
    } else if (const std::optional<std::string> why = WhyNotAlias(node, input, *layout, output)) {
      return Copy(node, AddView(input, *layout, output), output, *why);
    } else {
      Alias(input, *std::move(layout), output);
      if (!values_.IsAddressable(output)) return Overflow(node);
    }
    view.kind = Instruction::Kind::kView;
    program_.instructions.push_back(std::move(view));
    return absl::OkStatus();
  }

  // Whether the bound `output` is a view of a whole workspace buffer, whose producer can then write
  // straight into the output, without a copy.
  bool CanWriteThrough(ValueId input, const Layout& layout, ValueId output) const {
    const Value& owner = values_[values_.storage(input)];
    const Value& result = values_[output];
    return values_.tensor(output) && !values_.tensor(input) && owner.type == result.type &&
           values_.offset(input) + layout.offset == 0 && HasStrides(result, layout.strides) &&
           owner.IsContiguous() && Volume(owner.dims) == Volume(result.dims);
  }

  std::optional<std::string> WhyNotAlias(NodeId node, ValueId input, const Layout& layout,
                                         ValueId output) const {
    const Value& result = values_[output];
    if (values_.tensor(output)) return "the output is bound to memory of its own";
    if (values_[input].type != result.type) {
      return absl::StrCat("the input is ", values_[input].type, " and the output ", result.type);
    }
    if (graph_.tensors()[output].has_declared_strides && !HasStrides(result, layout.strides)) {
      return "the output declares other strides";
    }
    if (result.ragged && !RaggedMultiplier(result, result.ragged->multiplier, layout.strides)) {
      return "the output's ragged offsets do not fit the input's strides";
    }
    // This pass is the first to move instructions, so a node's id is still its position.
    if (dataflow_.IsUpdatedBetween(node, dataflow_.last_reader(output).value_or(node), {{input}})) {
      return "the input is updated before the output's last use";
    }
    return std::nullopt;
  }

  void Alias(ValueId input, Layout layout, ValueId output) {
    if (const Value& result = values_[output]; result.ragged) {
      const auto multiplier = RaggedMultiplier(result, result.ragged->multiplier, layout.strides);
      if (multiplier) values_.SetRaggedMultiplier(output, *multiplier);
    }
    values_.Alias(output, input, std::move(layout.strides), layout.offset);
  }

  ValueId AddView(ValueId input, const Layout& layout, ValueId output) {
    return values_.AddView(input, values_[output].dims, layout.strides, layout.offset);
  }

  // A contiguous temporary of a whole-byte type supports every view.
  absl::Status CopyThroughTemporary(const Instruction& view, std::string_view why) {
    const NodeId node = view.operation.sources.front();
    const ValueId input = view.reads.front();
    const ValueId output = view.writes.front();
    const ValueId contiguous =
        values_.AddTemporary(ByteAddressable(values_[input].type), values_[input].dims);
    const std::optional<Layout> layout =
        LayoutOf(view.operation.node, values_[contiguous], graph_.tensors()[output]);
    if (!layout) return Overflow(node);
    ABSL_RETURN_IF_ERROR(Copy(node, input, contiguous, why));
    return Copy(node, AddView(contiguous, *layout, output), output, "from a contiguous temporary");
  }

  absl::Status Copy(NodeId node, ValueId from, ValueId to, std::string_view why) {
    if (!values_.IsAddressable(from) || !values_.IsAddressable(to)) return Overflow(node);
    Operation copy = CopyOperation(from, values_[from].type, to);
    copy.sources = {node};
    program_.instructions.push_back(Instruction::Of(std::move(copy), values_));
    program_.instructions.back().notes.push_back(absl::StrCat("copied: ", why));
    return absl::OkStatus();
  }

  absl::Status Overflow(NodeId node) const {
    return Refuse(Reason::kLimitExceeded, graph_.NodeField(node),
                  absl::StrCat(graph_.NodeLabel(node), ": the view's strides or offset overflow"));
  }

  const Graph& graph_;
  Program& program_;
  ValueTable& values_;
  const Dataflow dataflow_;
};

}  // namespace

absl::Status AssignLayouts(const Graph& graph, Program& program) {
  return LayoutPass(graph, program).Run();
}

}  // namespace kernelwire
