#include "server/plan/lowering/common/pointwise_chain.h"

#include <array>
#include <limits>
#include <optional>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "absl/log/check.h"
#include "base/element.h"
#include "graph/ir/data_type.h"

namespace kernelwire {
namespace {

using Instruction = PointwiseProgram::Instruction;
using Source = PointwiseProgram::Source;

static_assert(static_cast<int>(PointwiseOp::kSelect) == v1::POINTWISE_MODE_SELECT);
static_assert(v1::PointwiseMode_MAX == v1::POINTWISE_MODE_SELECT);
static_assert(kMaxChainNodes <= PointwiseProgram::kMaxNodes);
static_assert(kMaxChainInputs <= kMaxPointwiseInputs);

// The cheapest number type that holds every value of `type`.
DataType NumberHolding(DataType type) {
  if (type == DataType::kInt32) return DataType::kInt64;
  return BitsOf(type) == 64 ? type : DataType::kFloat32;
}

PointwiseAttributes<double> AttributesOf(const v1::Pointwise& node) {
  switch (node.mode()) {
    case v1::POINTWISE_MODE_RELU:
      return {.factor = node.relu_slope(),
              .lower = node.relu_lower_clip(),
              .upper = node.has_relu_upper_clip() ? node.relu_upper_clip()
                                                  : std::numeric_limits<double>::infinity()};
    case v1::POINTWISE_MODE_SWISH:
      return {.factor = node.has_swish_beta() ? node.swish_beta() : 1};
    case v1::POINTWISE_MODE_ELU:
      return {.factor = node.has_elu_alpha() ? node.elu_alpha() : 1};
    case v1::POINTWISE_MODE_SOFTPLUS:
      return {.factor = node.has_softplus_beta() ? node.softplus_beta() : 1};
    default:
      return {};
  }
}

uint64_t Convert(uint64_t code, DataType from, DataType to) {
  return IsFloat(from) ? Encode(to, Decode<double>(from, code))
                       : Encode(to, Decode<int64_t>(from, code));
}

}  // namespace

class PointwiseChain::Compiler {
 public:
  Compiler(const VariantBuilder& builder, PointwiseChain& chain)
      : builder_(builder), chain_(chain) {}

  void Add(const v1::Node& node) {
    const v1::Pointwise& pointwise = node.pointwise();
    Instruction instruction{.op = static_cast<PointwiseOp>(pointwise.mode()),
                            .attributes = AttributesOf(pointwise)};
    instruction.number = NumberFor(node, instruction);
    const DataType output_type = builder_.value(pointwise.output()).type;
    const bool rounds = pointwise.output() == chain_.output_ ||
                        instruction.op == PointwiseOp::kCast || !IsFloat(output_type);
    instruction.result = rounds ? output_type : instruction.number;

    if (IsSquare(pointwise)) {
      const Source base = Read(pointwise.inputs(0), instruction.number);
      instruction.op = PointwiseOp::kMul;
      instruction.source_count = 2;
      instruction.sources = {base, base};
    } else {
      for (const int64_t input : pointwise.inputs()) {
        const bool is_condition =
            instruction.op == PointwiseOp::kSelect && instruction.source_count == 0;
        instruction.sources[instruction.source_count++] =
            is_condition ? ReadCondition(input, instruction.number)
                         : Read(input, instruction.number);
      }
    }
    sources_[pointwise.output()] = Append(instruction);
  }

 private:
  DataType NumberFor(const v1::Node& node, const Instruction& instruction) const {
    const v1::Pointwise& pointwise = node.pointwise();
    if (instruction.op == PointwiseOp::kIdentity || instruction.op == PointwiseOp::kCast) {
      return NumberHolding(builder_.value(pointwise.inputs(0)).type);
    }
    if (instruction.op == PointwiseOp::kSelect) {
      const DataType output_type = builder_.value(pointwise.output()).type;
      return IsInteger(output_type) ? DataType::kInt64 : NumberHolding(output_type);
    }
    const DataType compute_type = FromProto(node.compute_data_type());
    if (IsFloat(compute_type)) return NumberHolding(compute_type);
    // In integers, the product with a ReLU's slope could overflow.
    return instruction.attributes.factor == 0 ? DataType::kInt64 : DataType::kFloat64;
  }

  // Models write x * x as pow(x, 2), which costs many times as much.
  bool IsSquare(const v1::Pointwise& node) const {
    if (node.mode() != v1::POINTWISE_MODE_POW) return false;
    const Value& exponent = builder_.value(node.inputs(1));
    return exponent.constant_code && Decode<double>(exponent.type, *exponent.constant_code) == 2;
  }

  Source Read(int64_t id, DataType number) {
    if (const auto known = sources_.find(id); known != sources_.end()) return known->second;
    const Value& value = builder_.value(id);
    if (value.constant_code) {
      chain_.program_.constants[constants_] = Convert(*value.constant_code, value.type, number);
      return {.kind = Source::Kind::kConstant, .index = constants_++, .type = number};
    }
    CHECK_LT(chain_.inputs_.size(), size_t{kMaxPointwiseInputs});
    const auto index = static_cast<uint8_t>(chain_.inputs_.size());
    chain_.inputs_.push_back(static_cast<ValueId>(id));
    return sources_[id] = {.kind = Source::Kind::kInput, .index = index, .type = value.type};
  }

  // Converting a condition to `number` must not turn it into 0.
  Source ReadCondition(int64_t id, DataType number) {
    const DataType type = builder_.value(id).type;
    const bool is_held =
        !IsFloat(type) || number == DataType::kFloat64 || number == NumberHolding(type);
    if (is_held) return Read(id, number);
    return Append({.op = PointwiseOp::kCast,
                   .number = DataType::kFloat64,
                   .result = DataType::kBool,
                   .source_count = 1,
                   .sources = {Read(id, DataType::kFloat64)}});
  }

  Source Append(const Instruction& instruction) {
    PointwiseProgram& program = chain_.program_;
    program.instructions[program.size] = instruction;
    return {.kind = Source::Kind::kResult,
            .index = static_cast<uint8_t>(program.size++),
            .type = instruction.result};
  }

  const VariantBuilder& builder_;
  PointwiseChain& chain_;
  absl::flat_hash_map<int64_t, Source> sources_;  // By ValueId: the inputs and results so far.
  uint8_t constants_ = 0;
};

PointwiseChain::PointwiseChain(const Operation& operation, const VariantBuilder& builder)
    : output_(static_cast<ValueId>(operation.node.pointwise().output())) {
  CHECK_LT(operation.chain.size(), size_t{PointwiseProgram::kMaxNodes});
  Compiler compiler(builder, *this);
  for (const v1::Node& node : operation.chain) compiler.Add(node);
  compiler.Add(operation.node);
}

ElementSpace PointwiseChain::Resolve(const StepContext& context) const {
  std::array<TensorRef, kMaxPointwiseInputs> inputs;
  for (size_t i = 0; i < inputs_.size(); ++i) inputs[i] = context[inputs_[i]];
  return {context[output_], std::span(inputs.data(), inputs_.size())};
}

absl::Status SupportsCopy(const Operation& operation, const VariantBuilder& builder) {
  const v1::Pointwise& node = operation.node.pointwise();
  const Value& input = builder.value(node.inputs(0));
  const bool only_moves =
      node.mode() == v1::POINTWISE_MODE_IDENTITY || node.mode() == v1::POINTWISE_MODE_CAST;
  if (only_moves && operation.chain.empty() && !input.constant_code && !IsSubByte(input.type) &&
      input.type == builder.value(node.output()).type) {
    return absl::OkStatus();
  }
  return Decline("");
}

}  // namespace kernelwire
