#include "graph/ir/graph.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "google/protobuf/unknown_field_set.h"
#include "graph/ir/operands.h"
#include "gtest/gtest.h"
#include "tests/support/fault_summary.h"
#include "tests/support/parse_graph.h"

namespace kernelwire {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;

constexpr std::string_view kProjection = R"(
    io_data_type: DATA_TYPE_FLOAT16 intermediate_data_type: DATA_TYPE_BFLOAT16
    tensors {uid: 1 name: "x" dims: [512, 8] dim_names: ["tokens", ""]}
    tensors {uid: 2 name: "w" dims: [8, 16] strides: [1, 8]}
    tensors {uid: 3 name: "xw" is_virtual: true}
    tensors {uid: 4 name: "y"}
    nodes {pointwise {mode: POINTWISE_MODE_RELU inputs: 3 output: 4}}
    nodes {name: "project" matmul {a: 1 b: 2 c: 3}})";

// The append comes first here, but must run after the readers of the old cache and of its view.
constexpr std::string_view kUpdate = R"(
    tensors {uid: 1 name: "cache" dims: [2, 8, 1, 4]}
    tensors {uid: 2 name: "rows" dims: [2, 1, 1, 4]}
    tensors {uid: 3 name: "at" value {int32: 0} is_runtime_value: true}
    tensors {uid: 4 name: "cache"}
    tensors {uid: 5 is_virtual: true}
    tensors {uid: 6 name: "old"}
    nodes {name: "append" cache_append {cache: 1 values: 2 positions: 3 output: 4}}
    nodes {name: "view" reshape {input: 1 output: 5 dims: -1}}
    nodes {name: "read" softmax {x: 5 y: 6}})";

v1::Graph Edited(std::string_view text, std::string_view from, std::string_view to) {
  EXPECT_THAT(text, HasSubstr(std::string(from)));
  return ParseGraphProto(absl::StrReplaceAll(text, {{from, to}}));
}

std::string Faults(const v1::Graph& proto) { return FaultSummary(Graph::Create(proto).status()); }

const TensorInfo& Tensor(const Graph& graph, int64_t uid) {
  return graph.tensors()[graph.FindTensorByUid(uid).value()];
}

std::vector<std::string> Labels(const Graph& graph, std::span<const TensorId> tensors) {
  std::vector<std::string> labels;
  for (const TensorId tensor : tensors) labels.push_back(graph.TensorLabel(tensor));
  return labels;
}

TEST(Graph, SortsNodesAndLeadsBackToTheCallersNames) {
  const Graph graph = ParseGraph(kProjection);
  EXPECT_EQ(OpName(graph.nodes()[0]), "matmul");
  EXPECT_EQ(graph.nodes()[0].name(), "");
  EXPECT_EQ(graph.nodes()[0].matmul().b(), graph.FindTensorByName("w"));
  EXPECT_EQ(graph.NodeLabel(0), "nodes[1] \"project\"");
  EXPECT_EQ(graph.NodeField(1), "nodes[0]");
  EXPECT_THAT(Labels(graph, graph.inputs()), ElementsAre("\"x\"", "\"w\""));
  EXPECT_THAT(Labels(graph, graph.outputs()), ElementsAre("\"y\""));
  EXPECT_EQ(graph.FindTensorByName(""), std::nullopt);
  EXPECT_EQ(graph.FindTensorByUid(5), std::nullopt);
  EXPECT_FALSE(graph.allow_tf32());
}

TEST(Graph, UnsetTypesComeFromTheGraph) {
  const Graph graph = ParseGraph(kProjection);
  EXPECT_EQ(Tensor(graph, 1).type, DataType::kFloat16);
  EXPECT_EQ(Tensor(graph, 3).type, DataType::kBFloat16);
  EXPECT_EQ(Tensor(graph, 4).type, DataType::kFloat16);
  EXPECT_EQ(graph.nodes()[0].compute_data_type(), v1::DATA_TYPE_FLOAT32);

  v1::Graph proto = ParseGraphProto(kProjection);
  proto.clear_intermediate_data_type();
  EXPECT_EQ(Faults(proto), "ATTRIBUTE_NOT_SET tensors[2].data_type");
  proto.clear_io_data_type();
  EXPECT_EQ(Faults(proto),
            "ATTRIBUTE_NOT_SET tensors[0].data_type; ATTRIBUTE_NOT_SET tensors[1].data_type");
}

TEST(Graph, InfersOutputDimsAndContiguousStrides) {
  const Graph graph = ParseGraph(kProjection);
  EXPECT_EQ(Tensor(graph, 4).dims, (Dims{Dim::Symbol(0), 16}));
  EXPECT_EQ(Tensor(graph, 4).strides, (Dims{16, 1}));
  EXPECT_EQ(Tensor(graph, 2).strides, (Dims{1, 8}));
  EXPECT_TRUE(Tensor(graph, 2).has_declared_strides);
  const v1::Tensor& y = graph.descriptor(graph.outputs()[0]);
  EXPECT_THAT(y.dims(), ElementsAre(512, 16));
  EXPECT_THAT(y.dim_names(), ElementsAre("tokens", ""));
  EXPECT_EQ(y.data_type(), v1::DATA_TYPE_FLOAT16);
}

TEST(Graph, ByValueScalarsAreOfThreeKinds) {
  const Graph graph = ParseGraph(R"(
      tensors {uid: 1 value {boolean: true}}
      tensors {uid: 2 value {float16: 1} is_runtime_value: true}
      tensors {uid: 3 is_runtime_value: true}
      tensors {uid: 4}
      nodes {pointwise {mode: POINTWISE_MODE_SELECT inputs: [1, 2, 3] output: 4}})");
  EXPECT_EQ(graph.inputs().size(), 3U);
  EXPECT_EQ(Tensor(graph, 1).value_code, 1U);
  EXPECT_FALSE(Tensor(graph, 1).is_runtime_value);
  EXPECT_EQ(Tensor(graph, 2).value_code, 0x3C00U);
  EXPECT_EQ(Tensor(graph, 2).type, DataType::kFloat16);
  EXPECT_TRUE(Tensor(graph, 2).is_runtime_value);
  EXPECT_EQ(Tensor(graph, 3).value_code, std::nullopt);
  EXPECT_EQ(Tensor(graph, 3).dims, Dims{1});
  EXPECT_EQ(Tensor(graph, 3).strides, Dims{1});
}

TEST(Graph, EachMistakeGivesOneFault) {
  struct Edit {
    std::string_view from, to, faults;
  };
  const std::string_view w = "dims: [8, 16] strides: [1, 8]";
  const std::string_view y = "name: \"y\"";
  const std::vector<Edit> edits = {
      {w, "", "ATTRIBUTE_NOT_SET tensors[1].dims"},
      {w, "dims: [8, 0]", "INVALID_VALUE tensors[1].dims[1]"},
      {w, "dims: [-8, 16]", "INVALID_VALUE tensors[1].dims[0]"},
      {w, "dims: [8, 16] strides: 1", "INVALID_VALUE tensors[1].strides"},
      {w, "dims: [8, 16] strides: [1, -8]", "INVALID_VALUE tensors[1].strides[1]"},
      {w, "dims: [8, 16] strides: [0, 0]", ""},
      {w, "dims: [8, 16] strides: [1, 1]", ""},
      {w, "dims: [8, 16] strides: [1, 72057594037927936]", "INVALID_VALUE tensors[1].strides"},
      {w, "dims: [8, 9007199254740992]", "INVALID_VALUE tensors[2].dims"},
      {w, "dims: [8, 16] alignment: 0", "INVALID_VALUE tensors[1].alignment"},
      {w, "dims: [8, 16] is_virtual: true", "INVALID_GRAPH tensors[1].is_virtual"},
      {w, "value {}", "ATTRIBUTE_NOT_SET tensors[1].value"},
      {w, "dims: [8, 16] data_type: 17", "INVALID_VALUE tensors[1].data_type"},
      {w, "dims: [8, 16] ragged_offset_uid: 9", "TENSOR_NOT_FOUND tensors[1].ragged_offset_uid"},
      {w, "dims: [8, 16] ragged_offset_uid: 1", "INVALID_VALUE tensors[1].ragged_offset_uid"},
      {w, "dims: [8, 16] ragged_offset_uid: 2", "INVALID_VALUE tensors[1].ragged_offset_uid"},
      {w, "dims: [8, 16] ragged_offset_uid: 4", "INVALID_GRAPH nodes[0]"},
      {w, "dims: [8, 16] ragged_offset_multiplier: 2",
       "ATTRIBUTE_NOT_SET tensors[1].ragged_offset_uid"},
      {w, "dims: [8, 16] dim_names: ['', 'tokens']", "INVALID_VALUE tensors[1].dims[1]"},
      {w, "dims: [8, 16] dim_names: ['', 'a*b']", "INVALID_VALUE tensors[1].dim_names[1]"},
      {w, "dims: [8, 16] dim_names: ['', 'a b']", "INVALID_VALUE tensors[1].dim_names[1]"},
      {y, "dims: [512, 16]", ""},
      {y, "dims: [512, 16] dim_names: ['tokens', '']", ""},
      {y, "dims: [512, 17]", "SHAPE_MISMATCH tensors[3].dims"},
      {y, "dims: [512, 16] dim_names: ['other', '']", "SHAPE_MISMATCH tensors[3].dims"},
      {y, "strides: [1, 512]", ""},
      {y, "strides: [1, 511]", "INVALID_VALUE tensors[3].strides"},
      {y, "strides: [0, 1]", "INVALID_VALUE tensors[3].strides"},
      {y, "strides: 1", "INVALID_VALUE tensors[3].strides"},
      {y, "data_type: DATA_TYPE_INT4 strides: [16, 1]", ""},
      {y, "data_type: DATA_TYPE_INT4 strides: [32, 1]", "INVALID_VALUE tensors[3].strides"},
      {y, "name: 'x'", "INVALID_GRAPH tensors[3].name"},
      {y, "name: 'xw'", ""},
      {y, "value {float32: 1}", "INVALID_GRAPH tensors[3]"},
      {y, "is_virtual: true", "INVALID_GRAPH nodes"},
      {y, "} tensors {dims: 1", "ATTRIBUTE_NOT_SET tensors[4].uid"},
      {y, "} tensors {uid: 1 dims: 1", "INVALID_GRAPH tensors[4].uid"},
      {y, "} nodes {softmax {x: 1 y: 3}", "INVALID_GRAPH nodes[2].matmul.c"},
      {y, "} batch_dim_name: 'tokens' tensors {uid: 5 dims: 1", ""},
      {y, "} batch_dim_name: 'batch' tensors {uid: 5 dims: 1", "INVALID_VALUE batch_dim_name"},
      {"name: \"xw\"", "value {float32: 1}", "INVALID_VALUE tensors[2].is_virtual"},
      {"name: \"xw\"", "is_runtime_value: true", "INVALID_VALUE tensors[2].is_virtual"},
      {"a: 1", "", "ATTRIBUTE_NOT_SET nodes[1].matmul.a"},
      {"b: 2", "", "ATTRIBUTE_NOT_SET nodes[1].matmul.b"},
      {"c: 3", "", "ATTRIBUTE_NOT_SET nodes[1].matmul.c"},
      {"b: 2", "b: 9", "TENSOR_NOT_FOUND nodes[1].matmul.b"},
      {"c: 3", "c: 9", "TENSOR_NOT_FOUND nodes[1].matmul.c"},
      {"inputs: 3", "inputs: 9", "TENSOR_NOT_FOUND nodes[0].pointwise.inputs[0]"},
      {"a: 1", "a: 4", "INVALID_GRAPH nodes[0]"},
      {"inputs: 3", "inputs: 4", "INVALID_GRAPH nodes[0]"},
      {"matmul {a: 1 b: 2 c: 3}", "", "ATTRIBUTE_NOT_SET nodes[1].op"},
      {"POINTWISE_MODE_RELU", "99", "INVALID_VALUE nodes[0].pointwise.mode"},
  };
  for (const auto& [from, to, faults] : edits) {
    EXPECT_EQ(Faults(Edited(kProjection, from, to)), faults) << from << " -> " << to;
  }
}

TEST(Graph, AFaultGivesNodeValuesAndExpectation) {
  EXPECT_EQ(Graph::Create(Edited(kProjection, "[8, 16]", "[7, 16]")).status().message(),
            R"(nodes[1] "project": matmul inner dimensions differ: )"
            R"(a "x" is [tokens, 8], b "w" is [7, 16])");
}

TEST(Graph, ReportsIndependentFaultsTogether) {
  v1::Graph proto = Edited(kProjection, "[8, 16]", "[7, 16] alignment: 3");
  proto.mutable_nodes(0)->mutable_pointwise()->set_swish_beta(2);
  EXPECT_EQ(Faults(proto),
            "INVALID_VALUE tensors[1].alignment; SHAPE_MISMATCH nodes[1].matmul.b; "
            "INVALID_VALUE nodes[0].pointwise.swish_beta");
}

TEST(Graph, ReportsAMissingTypeBesideATensorsOtherFaults) {
  EXPECT_EQ(Faults(ParseText<v1::Graph>("tensors {uid: 1 dims: 0}")),
            "INVALID_VALUE tensors[0].dims[0]; ATTRIBUTE_NOT_SET tensors[0].data_type");
  EXPECT_EQ(Faults(ParseText<v1::Graph>("tensors {uid: 1}")),
            "ATTRIBUTE_NOT_SET tensors[0].dims; ATTRIBUTE_NOT_SET tensors[0].data_type");
}

TEST(Graph, BlamesAMistypedDimensionNameBeforeAnUnknownOne) {
  const auto message = [](std::string_view name) {
    return std::string(Graph::Create(Edited(kProjection, "tokens", name)).status().message());
  };
  EXPECT_THAT(message("seq len"), EndsWith(R"(expected +, - or * at "len")"));
  EXPECT_THAT(message("batch*seq"), EndsWith(R"(settle the maximum of "batch")"));
}

TEST(Graph, NamesAllThatAMatmulLacks) {
  EXPECT_EQ(Faults(ParseText<v1::Graph>("nodes {matmul {}}")),
            "ATTRIBUTE_NOT_SET nodes[0].matmul.a; ATTRIBUTE_NOT_SET nodes[0].matmul.b; "
            "ATTRIBUTE_NOT_SET nodes[0].matmul.c; ATTRIBUTE_NOT_SET nodes[0].compute_data_type");
}

TEST(Graph, RefusesUnknownFields) {
  v1::Graph proto = ParseGraphProto(kProjection);
  proto.mutable_nodes(1)->mutable_matmul()->mutable_unknown_fields()->AddVarint(99, 1);
  EXPECT_EQ(Faults(proto), "INVALID_VALUE nodes[1].matmul");
}

TEST(Graph, BoundsItsSizeAndItsErrors) {
  v1::Graph proto = ParseGraphProto(kProjection);
  EXPECT_EQ(FaultSummary(Graph::Create(proto, {.max_nodes = 1}).status()), "LIMIT_EXCEEDED nodes");
  EXPECT_EQ(FaultSummary(Graph::Create(proto, {.max_tensors = 3}).status()),
            "LIMIT_EXCEEDED tensors");
  for (int i = 0; i < 1000; ++i) proto.add_nodes()->set_name(std::string(1000, 'n'));
  const absl::Status status = Graph::Create(proto).status();
  EXPECT_THAT(status.message(), EndsWith("and 900 more faults"));
  EXPECT_LT(status.message().size(), 20'000U);
}

TEST(Graph, BoundsItsListsOfInputs) {
  v1::Graph proto =
      ParseGraphProto("tensors {uid: 1 dims: 4} tensors {uid: 2} nodes {concatenate {output: 2}}");
  v1::Concatenate& concatenate = *proto.mutable_nodes(0)->mutable_concatenate();
  concatenate.mutable_inputs()->resize(8, 1);
  EXPECT_EQ(FaultSummary(Graph::Create(proto, {.max_tensors = 2}).status()), "");
  concatenate.add_inputs(1);
  EXPECT_EQ(FaultSummary(Graph::Create(proto, {.max_tensors = 2}).status()),
            "LIMIT_EXCEEDED nodes");
}

TEST(Graph, BoundsTheNumberOfDimensionNames) {
  std::string text(kProjection);
  for (int i = 1; i < 64; ++i) {
    absl::StrAppend(&text, "tensors {uid: ", 10 + i, " dims: 2 dim_names: 'n", i, "'}");
  }
  EXPECT_EQ(ParseGraph(text).symbol_names().size(), 64U);
  text += "tensors {uid: 99 dims: 2 dim_names: 'extra'}";
  EXPECT_THAT(Graph::Create(ParseGraphProto(text)).status().message(), HasSubstr("at most 64"));
}

TEST(Graph, TakesALongChainInReverseOrder) {
  constexpr int kLength = 100'000;
  v1::Graph proto = ParseGraphProto("tensors {uid: 0 dims: 4}");
  for (int uid = kLength; uid > 0; --uid) {
    proto.add_tensors()->set_uid(uid);
    v1::Softmax& softmax = *proto.add_nodes()->mutable_softmax();
    softmax.set_x(uid - 1);
    softmax.set_y(uid);
  }
  EXPECT_EQ(Graph::Create(proto)->NodeField(0), "nodes[99999]");
}

TEST(Graph, AnUpdateSharesStorageAndWaitsForReaders) {
  const Graph graph = ParseGraph(kUpdate);
  EXPECT_EQ(graph.NodeLabel(2), "nodes[0] \"append\"");
  EXPECT_TRUE(Tensor(graph, 1).is_updated);
  EXPECT_EQ(Tensor(graph, 4).storage, graph.FindTensorByUid(1));
  EXPECT_EQ(graph.FindTensorByName("cache"), graph.FindTensorByUid(1));
  EXPECT_THAT(Labels(graph, graph.outputs()), ElementsAre("\"old\""));
}

TEST(Graph, AViewMayBeReadAfterTheUpdate) {
  const Graph graph = ParseGraph(absl::StrCat(kUpdate, R"(
      tensors {uid: 7 is_virtual: true} tensors {uid: 8}
      nodes {reshape {input: 4 output: 7 dims: -1}}
      nodes {pointwise {mode: POINTWISE_MODE_SUB inputs: [7, 5] output: 8}})"));
  EXPECT_EQ(graph.NodeLabel(0), "nodes[1] \"view\"");
  EXPECT_EQ(graph.NodeField(4), "nodes[4]");
}

TEST(Graph, UpdatesChain) {
  const Graph graph = ParseGraph(absl::StrCat(
      kUpdate,
      "tensors {uid: 7} nodes {cache_append {cache: 4 values: 2 positions: 3 output: 7}}"));
  EXPECT_EQ(Tensor(graph, 7).storage, graph.FindTensorByUid(1));
  EXPECT_FALSE(Tensor(graph, 4).is_updated);
}

TEST(Graph, RefusesUpdatesThatCannotBeOrderedOrStored) {
  const auto faults = [](std::string_view node) {
    return Faults(ParseGraphProto(absl::StrCat(kUpdate, "tensors {uid: 7} nodes {", node, "}")));
  };
  EXPECT_EQ(faults("cache_append {cache: 1 values: 2 positions: 3 output: 7}"),
            "INVALID_GRAPH nodes[3].cache_append.cache");
  EXPECT_EQ(faults("pointwise {mode: POINTWISE_MODE_ADD inputs: [1, 4] output: 7}"),
            "INVALID_GRAPH nodes[0]");
  EXPECT_EQ(faults("softmax {x: 4 y: 7}} tensors {uid: 8} "
                   "nodes {cache_append {cache: 7 values: 2 positions: 3 output: 8}"),
            "INVALID_GRAPH nodes[4].cache_append.cache");
  EXPECT_EQ(Faults(Edited(kUpdate, "values: 2", "values: 1")), "INVALID_GRAPH nodes[0]");
  EXPECT_EQ(Faults(Edited(kUpdate, "[2, 8, 1, 4]", "[2, 8, 1, 4] strides: [0, 4, 4, 1]")),
            "INVALID_VALUE tensors[0].strides");
}

}  // namespace
}  // namespace kernelwire
