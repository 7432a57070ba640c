#include "graph/ops/node_context.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "graph/ir/data_type.h"
#include "graph/validate/draft.h"

namespace kernelwire {

using enum Reason;

NodeContext::NodeContext(int index, v1::Node& node, Draft& draft)
    : index_(index),
      node_(node),
      draft_(draft),
      operands_(draft.topology().nodes[index].operands),
      faults_(NodeScope(draft.graph(), index, draft.faults())) {}

bool NodeContext::IsReady() const {
  return !draft_.topology().nodes[index_].is_faulty &&
         std::ranges::all_of(operands_, [this](const Operand& operand) {
           return operand.is_output() || draft_.IsReady(operand.tensor);
         });
}

Arg NodeContext::Input(std::string_view field) const {
  const auto operand = std::ranges::find(operands_, field, &Operand::field);
  return operand != operands_.end() ? Arg{&*operand, draft_.tensor(operand->tensor)} : Arg{};
}

std::vector<Arg> NodeContext::Inputs(std::string_view field) const {
  std::vector<Arg> args;
  for (const Operand& operand : operands_) {
    if (operand.field == field) args.push_back({&operand, draft_.tensor(operand.tensor)});
  }
  return args;
}

Arg NodeContext::Produce(std::string_view field, Dims dims, DataType type) {
  const auto operand = std::ranges::find(operands_, field, &Operand::field);
  if (operand == operands_.end()) return {};
  return {&*operand, draft_.Resolve(static_cast<int>(operand->tensor), std::move(dims), type)};
}

Arg NodeContext::ProduceFrom(const Arg& source, Dims dims) {
  return Produce("output", std::move(dims), HasFloatInput() ? DataType::kUnset : source->type);
}

bool NodeContext::HasInput(bool (*matches)(DataType)) const {
  return std::ranges::any_of(operands_, [&](const Operand& operand) {
    const TensorInfo* info = draft_.tensor(operand.tensor);
    return !operand.is_output() && info != nullptr && matches(info->type);
  });
}

bool NodeContext::HasFloatInput() const { return HasInput(IsFloat); }

void NodeContext::UseComputeType(Computes computes) {
  const DataType own = FromProto(draft_.graph().nodes(index_).compute_data_type());
  DataType type = own != DataType::kUnset ? own : FromProto(draft_.graph().compute_data_type());
  const bool takes_integers = computes == Computes::kInAnyType;
  if (type == DataType::kUnset) {
    faults_.Add(kAttributeNotSet, "compute_data_type",
                "compute_data_type is not set, and neither is the graph's");
  } else if (IsFloat(type) ? BitsOf(type) < 16 : !takes_integers || BitsOf(type) < 32) {
    faults_.Add(kTypeMismatch, "compute_data_type",
                absl::StrCat(OpName(node_), " cannot compute in ", type, "; expected ",
                             takes_integers ? "int32, int64, " : "",
                             "float16, bfloat16, float32 or float64"));
    type = DataType::kUnset;
  } else if (own == DataType::kUnset &&
             HasInput([](DataType input) { return input == DataType::kFloat64; })) {
    type = DataType::kFloat64;
  }
  node_.set_compute_data_type(ToProto(type));
}

void NodeContext::UseExactComputeType() {
  const bool is_wide = HasInput([](DataType input) { return input == DataType::kFloat64; });
  node_.set_compute_data_type(is_wide           ? v1::DATA_TYPE_FLOAT64
                              : HasFloatInput() ? v1::DATA_TYPE_FLOAT32
                                                : v1::DATA_TYPE_INT64);
}

bool NodeContext::Fail(Reason reason, std::string_view field, std::string_view message) const {
  const std::string_view op = OpName(node_);
  faults_.Add(reason, absl::StrCat(op, ".", field), absl::StrCat(op, " ", message));
  return false;
}

bool NodeContext::FailValue(std::string_view field, const absl::AlphaNum& value,
                            std::string_view expected) const {
  return Fail(kInvalidValue, field, absl::StrCat(field, " is ", value, "; expected ", expected));
}

bool NodeContext::FailDims(const Arg& arg, std::string_view expected) const {
  return Fail(kShapeMismatch, arg.operand->path(),
              absl::StrCat(Label(arg), " is ", Spell(arg->dims), "; expected ", expected));
}

bool NodeContext::FailType(const Arg& arg, std::string_view expected) const {
  return Fail(kTypeMismatch, arg.operand->path(),
              absl::StrCat(Label(arg), " is ", arg->type, "; expected ", expected));
}

bool NodeContext::FailPair(std::string_view what, const Arg& first, const Arg& second) const {
  return Fail(kShapeMismatch, second.operand->path(),
              absl::StrCat(what, " differ: ", Label(first), " is ", Spell(first->dims), ", ",
                           Label(second), " is ", Spell(second->dims)));
}

bool NodeContext::ExpectFloat(const Arg& arg) const {
  return !arg || IsFloat(arg->type) || FailType(arg, "a float type");
}

bool NodeContext::ExpectIndexType(const Arg& arg) const {
  return !arg || arg->type == DataType::kInt32 || arg->type == DataType::kInt64 ||
         FailType(arg, "int32 or int64");
}

bool NodeContext::ExpectType(const Arg& arg, DataType type) const {
  return !arg || arg->type == type || FailType(arg, NameOf(type));
}

bool NodeContext::ExpectRank(const Arg& arg, int rank, std::string_view layout) const {
  return !arg || arg.rank() == rank || FailDims(arg, layout);
}

bool NodeContext::ExpectDims(const Arg& arg, const Dims& dims) const {
  return !arg || arg->dims == dims || FailDims(arg, Spell(dims));
}

bool NodeContext::ExpectOneOr(const Arg& arg, const Dims& dims) const {
  return !arg || arg->dims == Dims{1} || arg->dims == dims ||
         FailDims(arg, absl::StrCat(Spell(dims), " or [1]"));
}

bool NodeContext::ExpectBroadcastsTo(const Arg& arg, const Dims& dims) const {
  if (!arg) return true;
  bool fits = arg->dims.size() <= dims.size();
  for (int back = 1; fits && back <= arg.rank(); ++back) {
    fits = arg.dim(-back) == 1 || arg.dim(-back) == dims[dims.size() - back];
  }
  return fits || FailDims(arg, absl::StrCat("dims that broadcast to ", Spell(dims)));
}

bool NodeContext::ExpectFinite(std::string_view field, double value) const {
  return std::isfinite(value) || FailValue(field, value, "a finite number");
}

bool NodeContext::ExpectAtLeast(std::string_view field, std::string_view what, const Dim& value,
                                const Dim& least) {
  return Require(value - least, field, what, value, "at least", least);
}

bool NodeContext::ExpectAtMost(std::string_view field, std::string_view what, const Dim& value,
                               const Dim& most) {
  return Require(most - value, field, what, value, "at most", most);
}

bool NodeContext::Require(const Dim& slack, std::string_view field, std::string_view what,
                          const Dim& value, std::string_view relation, const Dim& bound) {
  const std::string_view op = OpName(node_);
  return draft_.Require(slack, faults_, absl::StrCat(op, ".", field), [&] {
    return absl::StrCat(op, " ", what, " is ", Spell(value), "; expected ", relation, " ",
                        Spell(bound));
  });
}

std::optional<int> NodeContext::Axis(std::string_view field, int axis, const Arg& arg) const {
  if (axis >= -arg.rank() && axis < arg.rank()) return axis < 0 ? axis + arg.rank() : axis;
  FailValue(field, axis,
            absl::StrCat(-arg.rank(), " to ", arg.rank() - 1, ", as ", Label(arg), " is ",
                         Spell(arg->dims)));
  return std::nullopt;
}

std::optional<Dim> NodeContext::ParseDim(std::string_view field, std::string_view text) const {
  absl::StatusOr<Dim> dim = draft_.symbols().Parse(text);
  if (dim.ok()) return *std::move(dim);
  Fail(kInvalidValue, field,
       absl::StrCat(field, " is ", Quoted(text), ": ", dim.status().message()));
  return std::nullopt;
}

bool NodeContext::IsGraphInput(const Arg& arg) const {
  return draft_.topology().tensors[arg.operand->tensor].producer == Topology::kNone;
}

TensorInfo& NodeContext::tensor(TensorId id) const { return *draft_.tensor(id); }

std::string NodeContext::Spell(const Dim& dim) const { return draft_.Spell(dim); }

std::string NodeContext::Spell(const Dims& dims) const { return draft_.Spell(dims); }

std::string NodeContext::Label(const Arg& arg) const {
  const v1::Tensor& descriptor = draft_.graph().tensors(static_cast<int>(arg.operand->tensor));
  return absl::StrCat(arg.operand->path(), " ", LabelOf(descriptor));
}

}  // namespace kernelwire
