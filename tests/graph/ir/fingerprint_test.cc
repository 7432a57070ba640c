#include <algorithm>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "graph/ir/graph.h"
#include "graph/ir/operands.h"
#include "gtest/gtest.h"
#include "tests/support/parse_graph.h"

namespace kernelwire {
namespace {

constexpr std::string_view kGraph = R"(
    tensors {uid: 1 name: "x" dims: [4, 16, 8] dim_names: ["batch", "seq", ""]}
    tensors {uid: 2 name: "w" dims: [8, 8]}
    tensors {uid: 3 name: "xw" is_virtual: true}
    tensors {uid: 4 name: "s" value {float32: 2.5}}
    tensors {uid: 5 name: "scaled" is_virtual: true}
    tensors {uid: 6 name: "last" is_virtual: true}
    tensors {uid: 7 name: "y"}
    tensors {uid: 8 name: "unused" dims: 3}
    tensors {uid: 9 name: "spare" dims: 5 dim_names: "batch+1"}
    nodes {name: "project" matmul {a: 1 b: 2 c: 3}}
    nodes {pointwise {mode: POINTWISE_MODE_SUB inputs: [3, 4] output: 5}}
    nodes {slice {input: 5 output: 6 ranges {axis: 1 begin: 1 end: 2}}}
    nodes {layer_norm {x: 6 y: 7}})";

using Edits = std::vector<std::pair<std::string_view, std::string_view>>;

Graph Edited(const Edits& edits) { return ParseGraph(absl::StrReplaceAll(kGraph, edits)); }

// The value comes from a separate implementation of the encoding in canonical_bytes.h.
TEST(Fingerprint, TheIdNeverChanges) {
  const Graph graph = ParseGraph(R"(
      tensors {uid: 1 name: "x" dims: [4, 8]} tensors {uid: 2 name: "y"}
      nodes {pointwise {mode: POINTWISE_MODE_SWISH inputs: 1 output: 2 swish_beta: 1.5}})");
  EXPECT_EQ(graph.id(), "60dd0a668912aaa512d00a1a435728598f7e79eee3dbf3d563ab4fcbec154a09");
}

TEST(Fingerprint, TheIdDoesNotDependOnTheOrderOfFieldsOnTheWire) {
  const v1::Graph types = ParseGraphProto("");
  v1::Graph proto;
  ASSERT_TRUE(proto.ParseFromString(ParseText<v1::Graph>(kGraph).SerializeAsString() +
                                    types.SerializeAsString()));
  EXPECT_EQ(Graph::Create(proto)->id(), ParseGraph(kGraph).id());
}

TEST(Fingerprint, NamesAndSpelledOutDefaultsChangeOnlyTheId) {
  const Graph graph = ParseGraph(kGraph);
  for (const Edits& edits : std::vector<Edits>{
           {{"\"x\"", "\"w\""}, {"\"w\"", "\"x\""}},
           {{"batch", "seq"}, {"seq", "batch"}},
           {{"batch+1", "1 + batch"}},
           {{"project", ""}},
           {{"y: 7", "y: 7 epsilon: 1e-5 axis: 2"}},
           {{"axis: 1", "axis: -2 step: 1"}},
           {{"[8, 8]", "[8, 8] strides: [8, 1] alignment: 16 data_type: DATA_TYPE_FLOAT32"}},
       }) {
    EXPECT_EQ(Edited(edits).plan_key(), graph.plan_key()) << edits[0].second;
    EXPECT_NE(Edited(edits).id(), graph.id()) << edits[0].second;
  }
}

TEST(Fingerprint, UidsAndOrderDoNotChangeThePlanKey) {
  const Graph graph = ParseGraph(kGraph);
  std::mt19937 random(1);
  std::vector<int64_t> uids = {0, -7, 3, 1, 2, 99, INT64_MAX, 8, 4, 5};
  for (int round = 0; round < 20; ++round) {
    v1::Graph proto = ParseGraphProto(kGraph);
    std::ranges::shuffle(uids, random);
    for (v1::Tensor& tensor : *proto.mutable_tensors()) tensor.set_uid(uids[tensor.uid()]);
    for (v1::Node& node : *proto.mutable_nodes()) {
      RenumberOperands(node, [&](int64_t uid) { return uids[uid]; });
    }
    std::shuffle(proto.mutable_tensors()->begin(), proto.mutable_tensors()->end(), random);
    std::shuffle(proto.mutable_nodes()->begin(), proto.mutable_nodes()->end(), random);
    const Graph shuffled = Graph::Create(proto).value();
    EXPECT_EQ(shuffled.plan_key(), graph.plan_key());
    EXPECT_EQ(shuffled.FindTensorByName("w"), graph.FindTensorByName("w"));
  }
}

TEST(Fingerprint, EveryOtherDifferenceChangesThePlanKey) {
  std::set<std::string> keys = {ParseGraph(kGraph).plan_key()};
  for (const auto& edit : Edits{
           {"2.5", "3.5"},
           {"2.5}", "2.5} is_runtime_value: true"},
           {"value {float32: 2.5}", "is_runtime_value: true"},
           {"value {float32: 2.5}", "dims: 1"},
           {"\"xw\" is_virtual: true", "\"xw\""},
           {"[8, 8]", "[8, 8] strides: [1, 8]"},
           {"[8, 8]", "[8, 8] alignment: 32"},
           {"[8, 8]", "[8, 8] data_type: DATA_TYPE_FLOAT16"},
           {"[8, 8]", "[8, 9]"},
           {"[4, 16, 8]", "[4, 17, 8]"},
           {"\"seq\"", "\"\""},
           {"\"seq\"", "\"4*batch\""},
           {"[3, 4]", "[4, 3]"},
           {"MODE_SUB", "MODE_ADD"},
           {"begin: 1 end: 2", "begin: 2 end: 3"},
           {"y: 7", "y: 7 epsilon: 0"},
           {"name: \"project\"", "compute_data_type: DATA_TYPE_FLOAT64"},
           {"nodes {slice", "allow_tf32: true nodes {slice"},
           {"nodes {slice", "batch_dim_name: 'batch' nodes {slice"},
       }) {
    EXPECT_TRUE(keys.insert(Edited({edit}).plan_key()).second) << edit.second;
  }
}

}  // namespace
}  // namespace kernelwire
