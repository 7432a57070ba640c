#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/sketch.h"

namespace kernelwire {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;
using testing::UnorderedElementsAre;

class EpilogueFusionTest : public testing::Test {
 protected:
  Sketch sketch_;
  const int64_t product_ = sketch_.Matmul(sketch_.Input({4, 8}), sketch_.Input({8, 6}));
};

TEST_F(EpilogueFusionTest, TakesABiasAndAnActivation) {
  const int64_t bias = sketch_.Input({6});
  const int64_t y =
      sketch_.Output(sketch_.Pointwise("GELU_TANH", {sketch_.Pointwise("ADD", {bias, product_})}));
  const Planned planned(sketch_);

  ASSERT_THAT(planned.Ops(), ElementsAre("matmul"));
  const Operation& fused = planned.program.instructions[0].operation;
  EXPECT_EQ(fused.epilogue, (Epilogue{.has_bias = true, .activation = Activation::kGeluTanh}));
  EXPECT_EQ(fused.bias, planned.id(bias));
  EXPECT_EQ(fused.node.matmul().c(), planned.id(y));
  EXPECT_THAT(fused.sources, ElementsAre(0, 1, 2));
  EXPECT_THAT(planned.Notes(), ElementsAre("fused: bias + GELU"));
}

TEST_F(EpilogueFusionTest, TakesAnActivationAlone) {
  sketch_.Output(sketch_.Pointwise("RELU", {product_}));
  EXPECT_THAT(Planned(sketch_).Notes(), ElementsAre("fused: ReLU"));
}

TEST_F(EpilogueFusionTest, LeavesAnActivationThatHasNoEpilogue) {
  const int64_t sum = sketch_.Pointwise("ADD", {product_, sketch_.Input({1, 6})});
  sketch_.Output(sketch_.Pointwise("SWISH", {sum}, "swish_beta: 2"));
  const Planned planned(sketch_);
  EXPECT_THAT(planned.Ops(), ElementsAre("matmul", "pointwise"));
  EXPECT_THAT(planned.Notes(), ElementsAre("fused: bias"));
}

TEST_F(EpilogueFusionTest, TakesOnlyOneBias) {
  const int64_t sum = sketch_.Pointwise("ADD", {product_, sketch_.Input({6})});
  sketch_.Output(sketch_.Pointwise("ADD", {sum, sketch_.Input({6})}));
  EXPECT_THAT(Planned(sketch_).Ops(), ElementsAre("matmul", "pointwise"));
}

TEST_F(EpilogueFusionTest, WaitsForABiasThatIsComputed) {
  const int64_t bias = sketch_.Pointwise("EXP", {sketch_.Input({6})});
  sketch_.Output(sketch_.Pointwise("ADD", {product_, bias}));
  EXPECT_THAT(Planned(sketch_).Ops(), ElementsAre("pointwise", "matmul"));
}

TEST_F(EpilogueFusionTest, LeavesAnAddendThatIsNoBias) {
  for (const auto& dims : {std::vector<int64_t>{4, 6}, {4, 1}, {1}, {1, 1, 6}}) {
    Sketch sketch = sketch_;
    sketch.Output(sketch.Pointwise("ADD", {product_, sketch.Input(dims)}));
    EXPECT_THAT(Planned(sketch).Ops(), ElementsAre("matmul", "pointwise"));
  }
}

TEST_F(EpilogueFusionTest, KeepsAProductThatIsAnOutput) {
  sketch_.Output(sketch_.Pointwise("RELU", {sketch_.Output(product_)}));
  EXPECT_THAT(Planned(sketch_).Notes(), IsEmpty());
}

TEST_F(EpilogueFusionTest, KeepsAProductThatAViewShows) {
  sketch_.Output(sketch_.Pointwise("RELU", {product_}));
  sketch_.Output(sketch_.View("slice", product_, "ranges { end: 1 }"));
  EXPECT_THAT(Planned(sketch_).Ops(), ElementsAre("matmul", "pointwise", "pointwise"));
}

TEST_F(EpilogueFusionTest, LeavesANodeThatComputesInAnotherType) {
  sketch_.Output(sketch_.Pointwise("RELU", {product_}));
  sketch_.last_node().set_compute_data_type(v1::DATA_TYPE_FLOAT64);
  EXPECT_THAT(Planned(sketch_).Notes(), IsEmpty());
}

TEST_F(EpilogueFusionTest, LeavesResultsThatAMatmulWouldSaturate) {
  for (const std::string_view type : {"INT32", "FP8_E4M3"}) {
    Sketch sketch = sketch_;
    sketch.Set(sketch.Output(sketch.Pointwise("RELU", {product_})),
               absl::StrFormat("data_type: DATA_TYPE_%s", type));
    EXPECT_THAT(Planned(sketch).Notes(), IsEmpty()) << type;
  }
}

TEST_F(EpilogueFusionTest, LeavesAMatmulWithAnOutputScale) {
  sketch_.last_node().mutable_matmul()->set_c_scale(sketch_.Input({1}));
  sketch_.Output(sketch_.Pointwise("RELU", {product_}));
  EXPECT_THAT(Planned(sketch_).Notes(), IsEmpty());
}

TEST(FusionTest, NeverMovesAReadPastAnUpdate) {
  for (const bool starts_with_matmul : {false, true}) {
    Sketch sketch;
    const int64_t cache = sketch.Input({1, 1, 1, 4});
    const int64_t before = starts_with_matmul ? sketch.Matmul(cache, sketch.Input({4, 4}))
                                              : sketch.Pointwise("NEG", {cache});
    const int64_t updated = sketch.Append(cache, sketch.Input({1, 1, 1, 4}));
    sketch.Output(sketch.Pointwise("ADD", {before, updated}));
    EXPECT_THAT(Planned(sketch).Ops(), ElementsAre(starts_with_matmul ? "matmul" : "pointwise",
                                                   "cache_append", "pointwise"));
  }
}

TEST(ChainFusionTest, TakesADiamondInOrder) {
  Sketch sketch;
  const int64_t top = sketch.Pointwise("ABS", {sketch.Input({8})});
  const int64_t left = sketch.Pointwise("EXP", {top});
  sketch.Output(sketch.Pointwise("MUL", {left, sketch.Pointwise("ADD", {top, left})}));
  const Planned planned(sketch);

  ASSERT_THAT(planned.Notes(), ElementsAre("fused: 4 pointwise nodes"));
  const Operation& fused = planned.program.instructions[0].operation;
  ASSERT_THAT(fused.chain, SizeIs(3));
  EXPECT_EQ(fused.chain[0].pointwise().output(), planned.id(top));
  EXPECT_EQ(fused.chain[1].pointwise().output(), planned.id(left));
}

TEST(ChainFusionTest, StopsAtAResultThatSomeoneElseReads) {
  Sketch sketch;
  const int64_t shared = sketch.Pointwise("EXP", {sketch.Pointwise("ABS", {sketch.Input({8})})});
  sketch.Output(sketch.Pointwise("NEG", {shared}));
  sketch.Output(sketch.Pointwise("LOG", {shared}));
  const Planned planned(sketch);
  EXPECT_THAT(planned.Ops(), SizeIs(3));
  EXPECT_THAT(planned.Notes(), ElementsAre("fused: 2 pointwise nodes"));
}

TEST(ChainFusionTest, DoesNotRecomputeOverALargeBroadcast) {
  for (const int64_t rows : {2, 1000}) {
    Sketch sketch;
    const int64_t scale = sketch.Pointwise("EXP", {sketch.Input({8})});
    sketch.Output(sketch.Pointwise("MUL", {sketch.Input({rows, 8}), scale}));
    EXPECT_THAT(Planned(sketch).Ops(), SizeIs(rows == 2 ? 1 : 2));
  }
}

TEST(ChainFusionTest, KeepsComputeTypesApart) {
  Sketch sketch;
  sketch.Output(sketch.Pointwise("EXP", {sketch.Pointwise("ABS", {sketch.Input({8})})}));
  sketch.last_node().set_compute_data_type(v1::DATA_TYPE_FLOAT64);
  EXPECT_THAT(Planned(sketch).Notes(), IsEmpty());
}

TEST(ChainFusionTest, SplitsAChainOfTooManyNodes) {
  Sketch sketch;
  int64_t x = sketch.Input({8});
  for (int node = 0; node < kMaxChainNodes + 3; ++node) x = sketch.Pointwise("NEG", {x});
  sketch.Output(x);
  EXPECT_THAT(Planned(sketch).Notes(),
              UnorderedElementsAre("fused: 3 pointwise nodes", "fused: 16 pointwise nodes"));
}

TEST(ChainFusionTest, SplitsAChainOfTooManyInputs) {
  Sketch sketch;
  int64_t sum = sketch.Input({8});
  for (int term = 0; term < 8; ++term) sum = sketch.Pointwise("ADD", {sum, sketch.Input({8})});
  sketch.Output(sum);
  const Planned planned(sketch);
  EXPECT_THAT(planned.Ops(), SizeIs(2));
  for (const Instruction& instruction : planned.program.instructions) {
    EXPECT_LE(std::set(instruction.reads.begin(), instruction.reads.end()).size(), kMaxChainInputs);
  }
}

}  // namespace
}  // namespace kernelwire
