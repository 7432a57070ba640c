#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/util/message_differencer.h"
#include "graph/ir/graph.h"
#include "graph/ir/operands.h"
#include "graph/ir/sizes.h"
#include "gtest/gtest.h"
#include "tests/graph/ops/op_cases.h"
#include "tests/support/fault_summary.h"

namespace kernelwire {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::util::MessageDifferencer;

std::string Outputs(const Graph& graph) {
  std::vector<std::string> outputs;
  for (const Operand& operand : OperandsOf(graph.nodes()[0])) {
    if (!operand.is_output()) continue;
    const TensorInfo& tensor = graph.tensors()[operand.tensor];
    outputs.push_back(absl::StrCat(tensor.type, " ", ToString(tensor.dims, graph.symbol_names())));
    if (!tensor.ragged) continue;
    absl::StrAppend(&outputs.back(), " ragged by ", graph.descriptor(tensor.ragged->offsets).uid(),
                    " times ", tensor.ragged->multiplier);
  }
  return absl::StrJoin(outputs, ", ");
}

class Op : public testing::TestWithParam<OpCase> {};
INSTANTIATE_TEST_SUITE_P(Table, Op, testing::ValuesIn(OpCases()));

TEST_P(Op, GivesItsOutputsOrItsFaults) {
  const v1::Graph proto = GetParam().ToProto();
  const absl::StatusOr<Graph> graph = Graph::Create(proto);
  if (!graph.ok()) {
    const std::string op = absl::StrCat("nodes[0].", OpName(proto.nodes(0)), ".");
    EXPECT_EQ(absl::StrReplaceAll(FaultSummary(graph.status()), {{op, ""}, {"nodes[0].", ""}}),
              GetParam().outcome)
        << graph.status().message();
    return;
  }
  EXPECT_EQ(Outputs(*graph), GetParam().outcome);
  MessageDifferencer differencer;
  differencer.set_scope(MessageDifferencer::PARTIAL);
  EXPECT_TRUE(differencer.Compare(GetParam().ResolvedFields(), graph->nodes()[0]))
      << graph->nodes()[0].DebugString();
}

TEST(Ops, TheTableCoversEveryOp) {
  std::set<int> ops;
  for (const OpCase& op : OpCases()) ops.insert(op.ToProto().nodes(0).op_case());
  EXPECT_EQ(std::ssize(ops), v1::Node::descriptor()->FindOneofByName("op")->field_count());
}

TEST(Ops, OnlyThoseThatComputeNeedAComputeType) {
  const auto faults = [](const OpCase& op) {
    v1::Graph proto = op.ToProto();
    proto.clear_compute_data_type();
    return FaultSummary(Graph::Create(proto).status());
  };
  const std::string_view missing = "ATTRIBUTE_NOT_SET nodes[0].compute_data_type";
  EXPECT_EQ(faults({"softmax {x: 1 y: 90}", "[4]"}), missing);
  EXPECT_EQ(faults({"pointwise {mode: NEG inputs: 1 output: 90}", "[4]"}), missing);
  EXPECT_EQ(faults({"pointwise {mode: NEG inputs: 1 output: 90}", "int32[4]"}), "");
  EXPECT_EQ(faults({"reshape {input: 1 output: 90 dims: -1}", "[4]"}), "");
  EXPECT_EQ(faults({"gather {data: 1 indices: 2 output: 90}", "[4]; int32[2]"}), "");
}

// Clears a random field somewhere in `message`, or gives it a value that tends to break arithmetic.
void Mutate(Message& message, std::mt19937& random) {
  constexpr auto kNumbers =
      std::to_array<int64_t>({0, 1, 2, 3, -1, -2, 90, 1LL << 31, 1LL << 55, INT64_MAX, INT64_MIN});
  constexpr auto kNames = std::to_array({"", "n", "n*n", "n-m", "0", "-1", "16-n", "(n+m)*b"});
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  const int64_t number = kNumbers[random() % kNumbers.size()];

  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  fields.push_back(type.field(static_cast<int>(random() % type.field_count())));
  const FieldDescriptor* field = fields[random() % fields.size()];
  const int count = field->is_repeated() ? reflection.FieldSize(message, field) : 0;
  const int index = static_cast<int>(random() % (count + 1));
  if (random() % 8 == 0) return reflection.ClearField(&message, field);
  if (field->message_type() != nullptr) {
    return Mutate(!field->is_repeated() ? *reflection.MutableMessage(&message, field)
                  : index < count       ? *reflection.MutableRepeatedMessage(&message, field, index)
                                        : *reflection.AddMessage(&message, field),
                  random);
  }
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64 && index < count) {
    return reflection.SetRepeatedInt64(&message, field, index, number);
  }
  const char* name = kNames[random() % kNames.size()];
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING && index < count) {
    return reflection.SetRepeatedString(&message, field, index, name);
  }
  std::string text = absl::StrCat(number);
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING) text = absl::StrCat("'", name, "'");
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) text = "true";
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_ENUM) text = absl::StrCat(random() % 20);
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_UINT32) text = absl::StrCat(random() % 512);
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT32) {
    text = absl::StrCat(std::clamp<int64_t>(number, INT32_MIN, INT32_MAX));
  }
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFieldValueFromString(text, field, &message));
}

void ExpectSoundSizes(const Graph& graph) {
  const absl::StatusOr<std::vector<int64_t>> sizes = SizeSolver(graph).Solve(true);
  if (!sizes.ok()) return;
  for (const TensorInfo& tensor : graph.tensors()) {
    EXPECT_NE(tensor.type, DataType::kUnset);
    EXPECT_EQ(tensor.strides.size(), tensor.dims.size());
    EXPECT_LE(Volume(tensor.dims).Evaluate(*sizes), int64_t{1} << 56);
    for (const Dim& dim : tensor.dims) EXPECT_GE(dim.Evaluate(*sizes), 0);
  }
}

TEST(Ops, AMutatedGraphIsRefusedWithFaultsOrIsSound) {
  std::mt19937 random(1);
  int accepted = 0;
  for (const OpCase& op : OpCases()) {
    const v1::Graph original = op.ToProto();
    for (int round = 0; round < 200; ++round) {
      v1::Graph proto = original;
      for (int edit = 0; edit <= round % 3; ++edit) Mutate(proto, random);
      const absl::StatusOr<Graph> graph = Graph::Create(proto);
      ASSERT_EQ(FaultsOf(graph.status()).empty(), graph.ok()) << proto.DebugString();
      if (!graph.ok()) continue;
      ++accepted;
      ExpectSoundSizes(*graph);
    }
  }
  EXPECT_GT(accepted, 1000);
}

}  // namespace
}  // namespace kernelwire
