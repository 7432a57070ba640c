#include "graph/ir/sizes.h"

#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/parse_graph.h"

namespace kernelwire {
namespace {

using testing::HasSubstr;

// `batch` and `past` appear only in derived dimensions.
constexpr std::string_view kGraph = R"(
    tensors {uid: 1 name: "offsets" dims: 5 dim_names: "batch+1"}
    tensors {uid: 2 name: "x" dims: [16, 8] dim_names: ["new", ""]}
    tensors {uid: 3 name: "all" dims: 48 dim_names: "past+new"}
    tensors {uid: 4 name: "flat" dims: 64 dim_names: "batch*new"}
    tensors {uid: 5 name: "table" dims: 40}
    tensors {uid: 6 name: "rows"}
    nodes {name: "cut"
           slice {input: 5 output: 6 ranges {begin_name: "past" end_name: "past+new"}}})";

using Shapes = std::vector<std::pair<std::string_view, std::vector<int64_t>>>;

class SizeSolverTest : public testing::Test {
 protected:
  std::string Spell(const absl::StatusOr<std::vector<int64_t>>& sizes) const {
    if (!sizes.ok()) return std::string(sizes.status().message());
    std::map<std::string, int64_t> named;
    for (size_t i = 0; i < sizes->size(); ++i) named[graph_.symbol_names()[i]] = (*sizes)[i];
    return absl::StrJoin(named, " ", absl::PairFormatter("="));
  }

  std::string Solve(const Shapes& shapes, bool default_to_maxima = false) const {
    SizeSolver solver = solver_;
    for (const auto& [name, dims] : shapes) {
      const absl::Status status = solver.Observe(*graph_.FindTensorByName(name), dims, "binding");
      if (!status.ok()) return Spell(status);
    }
    return Spell(solver.Solve(default_to_maxima));
  }

  const Graph graph_ = ParseGraph(kGraph);
  SizeSolver solver_{graph_};
};

TEST_F(SizeSolverTest, DerivedDimensionsGiveMaxima) {
  const Sizes maxima = graph_.symbol_maxima();
  EXPECT_EQ(Spell(std::vector(maxima.begin(), maxima.end())), "batch=4 new=16 past=32");
}

TEST_F(SizeSolverTest, SolvesInAnyOrder) {
  EXPECT_EQ(Solve({{"offsets", {3}}, {"x", {5, 8}}, {"all", {12}}}), "batch=2 new=5 past=7");
  EXPECT_EQ(Solve({{"all", {12}}, {"flat", {10}}, {"offsets", {3}}}), "batch=2 new=5 past=7");
}

TEST_F(SizeSolverTest, ANameMayBeZero) {
  EXPECT_EQ(Solve({{"offsets", {1}}, {"flat", {0}}, {"x", {3, 8}}, {"all", {3}}}),
            "batch=0 new=3 past=0");
  EXPECT_THAT(Solve({{"offsets", {1}}, {"flat", {2}}}), HasSubstr("is 2; expected"));
}

TEST_F(SizeSolverTest, RefusesWhatContradictsTheGraph) {
  EXPECT_EQ(Solve({{"x", {5}}}), R"(binding: "x" has rank 1; expected dims [new, 8])");
  EXPECT_EQ(Solve({{"x", {5, 9}}}), R"(binding: dimension 1 of "x" [new, 8] is 9; expected 8)");
  EXPECT_THAT(Solve({{"x", {17, 8}}}), HasSubstr("is 17; expected new, at most 16"));
  EXPECT_THAT(Solve({{"x", {-1, 8}}}), HasSubstr("is -1"));
  EXPECT_THAT(Solve({{"offsets", {0}}}), HasSubstr("is 0; expected batch+1"));
  EXPECT_THAT(Solve({{"flat", {INT64_MAX}}}), HasSubstr("at most 64"));
}

TEST_F(SizeSolverTest, RefusesWhatContradictsTheCall) {
  EXPECT_THAT(Solve({{"x", {5, 8}}, {"rows", {6}}}), HasSubstr("which is 5 elsewhere in the call"));
  EXPECT_THAT(Solve({{"flat", {11}}, {"x", {5, 8}}}), HasSubstr(R"(dimension 0 of "flat")"));
  EXPECT_THAT(Solve({{"all", {3}}, {"x", {5, 8}}}), HasSubstr(R"(dimension 0 of "all")"));
}

TEST_F(SizeSolverTest, TakesSizesByName) {
  EXPECT_THAT(Solve({{"offsets", {3}}, {"x", {5, 8}}}),
              HasSubstr(R"("past": give it in dim_sizes)"));
  EXPECT_THAT(solver_.SetSize("past", 33, "dim_sizes").message(), HasSubstr("expected 0 to 32"));
  EXPECT_THAT(solver_.SetSize("seq", 1, "dim_sizes").message(), HasSubstr("no dimension named"));
  ASSERT_TRUE(solver_.SetSize("past", 4, "dim_sizes").ok());
  EXPECT_THAT(solver_.SetSize("past", 5, "dim_sizes").message(), HasSubstr("expected 4"));
  EXPECT_EQ(Solve({{"offsets", {3}}, {"x", {5, 8}}}), "batch=2 new=5 past=4");
}

TEST_F(SizeSolverTest, DefaultsToTheLargestSizesThatAreValid) {
  EXPECT_EQ(Solve({{"x", {5, 8}}}, true), "batch=4 new=5 past=32");
  EXPECT_EQ(Solve({}, true), "batch=2 new=8 past=16");
}

TEST_F(SizeSolverTest, ChecksSlicesInEachCall) {
  EXPECT_EQ(Solve({{"offsets", {3}}, {"x", {9, 8}}, {"all", {40}}}), "batch=2 new=9 past=31");
  EXPECT_THAT(Solve({{"offsets", {3}}, {"x", {9, 8}}, {"all", {41}}}),
              HasSubstr(R"(nodes[0] "cut": slice ranges[0].end is new+past; expected at most 40)"));
}

TEST(CheckSizes, TheLastTokenNeedsAToken) {
  const Graph graph = ParseGraph(R"(
      tensors {uid: 1 dims: 8 dim_names: "n"} tensors {uid: 2}
      nodes {slice {input: 1 output: 2 ranges {begin: -1}}})");
  EXPECT_EQ(graph.tensors()[1].slice_begins, Dims{Dim::Symbol(0) - 1});
  EXPECT_TRUE(graph.CheckSizes(std::vector<int64_t>{1}).ok());
  EXPECT_THAT(graph.CheckSizes(std::vector<int64_t>{0}).message(), HasSubstr("n = 0"));
  EXPECT_FALSE(graph.CheckSizes(std::vector<int64_t>{9}).ok());
  EXPECT_FALSE(graph.CheckSizes({}).ok());
}

TEST(CheckSizes, AttentionLengthsStayBelowTwoToThe29) {
  const Graph graph = ParseGraph(R"(
      tensors {uid: 1 dims: [1, 1073741824, 1, 8] dim_names: ["", "n", "", ""]} tensors {uid: 2}
      nodes {attention {q: 1 k: 1 v: 1 o: 2}})");
  EXPECT_TRUE(graph.CheckSizes(std::vector<int64_t>{(1 << 29) - 1}).ok());
  EXPECT_FALSE(graph.CheckSizes(std::vector<int64_t>{1 << 29}).ok());
}

}  // namespace
}  // namespace kernelwire
