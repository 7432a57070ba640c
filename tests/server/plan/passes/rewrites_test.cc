#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/device/named_devices.h"
#include "server/plan/plan.h"
#include "tests/support/sketch.h"

namespace kernelwire {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

class RewriteTest : public testing::Test {
 protected:
  // The launches of the plan on an H100.
  std::vector<Choice> Launches(const PlanOptions& options = {}) const {
    const Graph graph = sketch_.Build();
    const auto plan = Plan::Compile(graph, H100(), options).value();
    std::vector<Choice> launches;
    for (const Choice& choice : plan->FindVariant(graph.symbol_maxima())->choices()) {
      if (choice.kernel != "view") launches.push_back(choice);
    }
    return launches;
  }

  std::vector<std::string> Recognized(const PlanOptions& options = {}) const {
    std::vector<std::string> names;
    for (const Choice& launch : Launches(options)) {
      for (std::string_view note : launch.notes) {
        if (absl::ConsumePrefix(&note, "recognized: ")) names.emplace_back(note);
      }
    }
    return names;
  }

  int64_t Constant(double number) {
    return sketch_.Input(
        {}, absl::StrFormat("data_type: DATA_TYPE_FLOAT32 value { float32: %.9g }", number));
  }
  int64_t With(std::string_view mode, int64_t x, double number) {
    return sketch_.Pointwise(mode, {x, Constant(number)});
  }
  int64_t Cast(int64_t x, std::string_view type) {
    return sketch_.Set(sketch_.Pointwise("CAST", {x}),
                       absl::StrFormat("data_type: DATA_TYPE_%s", type));
  }

  Sketch sketch_;
};

class AttentionRewriteTest : public RewriteTest {
 protected:
  AttentionRewriteTest() {
    sketch_.proto().set_io_data_type(v1::DATA_TYPE_FLOAT16);
    sketch_.proto().set_intermediate_data_type(v1::DATA_TYPE_FLOAT16);
  }

  int64_t Transpose(int64_t x, std::string_view axes) {
    return sketch_.View("transpose", x, absl::StrFormat("permutation: [%s]", axes));
  }
  // [2, heads, 128, head_dim], from the layout that a projection gives.
  int64_t Heads(int64_t heads = 4, int64_t head_dim = 64) {
    return Transpose(sketch_.Input({2, 128, heads, head_dim}), "0, 2, 1, 3");
  }
  // Two heads as four.
  int64_t Repeated() {
    const int64_t heads = sketch_.View("reshape", Heads(2), "dims: [2, 2, 1, 128, 64]");
    return sketch_.View("reshape", sketch_.View("broadcast", heads, "dims: [2, 2, 2, 128, 64]"),
                        "dims: [2, 4, 128, 64]");
  }
  int64_t Scores(int64_t q, int64_t k) {
    return With("MUL", sketch_.Matmul(q, Transpose(k, "0, 1, 3, 2")), 0.125);
  }
  int64_t Scores() { return Scores(Heads(), Heads()); }
  int64_t Softmax(int64_t x, int axis = -1) {
    return sketch_.Node(absl::StrFormat("softmax { x: %d y: $ axis: %d }", x, axis));
  }
  void Finish(int64_t probabilities, int64_t v) {
    const int64_t o = Transpose(sketch_.Matmul(probabilities, v), "0, 2, 1, 3");
    sketch_.Output(sketch_.View("reshape", o, "dims: [2, 128, -1]"));
  }
  int64_t Condition() { return sketch_.Input({128, 128}, "data_type: DATA_TYPE_BOOL"); }
};

TEST_F(AttentionRewriteTest, IsOneLaunchThatNamesEveryNode) {
  Finish(Cast(Softmax(Cast(Scores(Heads(), Repeated()), "FLOAT32")), "FLOAT16"), Repeated());
  const std::vector<Choice> launches = Launches();
  ASSERT_THAT(launches, SizeIs(1));
  EXPECT_EQ(launches[0].kernel, "flash_attn/hopper");
  EXPECT_THAT(launches[0].nodes, SizeIs(sketch_.proto().nodes_size()));
  EXPECT_THAT(launches[0].notes, testing::Not(testing::Contains(HasSubstr("copied"))));
}

TEST_F(AttentionRewriteTest, IsOffWithoutFusion) {
  Finish(Softmax(Scores()), Heads());
  EXPECT_THAT(Recognized(), ElementsAre("attention"));
  EXPECT_THAT(Recognized({.fuse = false}), IsEmpty());
}

TEST_F(AttentionRewriteTest, LayersShareWhatIsDerivedFromTheirMask) {
  const int64_t mask = sketch_.Input({2, 1, 1, 128});
  for (int layer = 0; layer < 3; ++layer) {
    Finish(Softmax(sketch_.Pointwise("ADD", {Scores(), mask})), Heads());
  }
  EXPECT_THAT(Launches(), SizeIs(1 + 3));
}

TEST_F(AttentionRewriteTest, LeavesProbabilitiesThatAreAnOutput) {
  Finish(sketch_.Output(Softmax(Scores())), Heads());
  EXPECT_THAT(Recognized(), IsEmpty());
}

TEST_F(AttentionRewriteTest, LeavesScoresThatHaveASecondReader) {
  const int64_t scores = Scores();
  sketch_.Output(sketch_.Pointwise("EXP", {scores}));
  Finish(Softmax(scores), Heads());
  EXPECT_THAT(Recognized(), IsEmpty());
}

TEST_F(AttentionRewriteTest, LeavesASoftmaxOverTheQueries) {
  Finish(Softmax(Scores(), 2), Heads());
  EXPECT_THAT(Recognized(), IsEmpty());
}

TEST_F(AttentionRewriteTest, LeavesACastThatRoundsMoreThanTheOperandsType) {
  Finish(Cast(Cast(Softmax(Scores()), "BFLOAT16"), "FLOAT16"), Heads());
  EXPECT_THAT(Recognized(), IsEmpty());
}

TEST_F(AttentionRewriteTest, LeavesAFillThatScoresCanReach) {
  Finish(Softmax(sketch_.Pointwise("SELECT", {Condition(), Scores(), Constant(-20)})), Heads());
  EXPECT_THAT(Recognized(), IsEmpty());
}

TEST_F(AttentionRewriteTest, LeavesHeadsThatAreTooWideForFlashAttention) {
  Finish(Softmax(Scores(Heads(4, 264), Heads(4, 264))), Heads());
  EXPECT_THAT(Recognized(), IsEmpty());
}

TEST_F(AttentionRewriteTest, LeavesKeysThatWouldBeCopiedForEachSequence) {
  Finish(Softmax(Scores(Heads(), sketch_.Input({1, 4, 128, 64}))), Heads());
  EXPECT_THAT(Recognized(), IsEmpty());
}

TEST_F(AttentionRewriteTest, LeavesASoftmaxBetweenTwoLinearLayers) {
  const int64_t logits = sketch_.Matmul(sketch_.Input({4, 64}), sketch_.Input({64, 64}));
  sketch_.Output(sketch_.Matmul(Softmax(logits), sketch_.Input({64, 64})));
  EXPECT_THAT(Recognized(), IsEmpty());
}

TEST_F(AttentionRewriteTest, ReadsACacheOnlyAsTheGraphDoes) {
  const int64_t cache = sketch_.Input({2, 128, 4, 64});
  const int64_t scores = Scores(Heads(), Transpose(cache, "0, 2, 1, 3"));
  const int64_t updated = sketch_.Append(cache, sketch_.Input({2, 1, 4, 64}));
  Finish(Softmax(scores), Transpose(updated, "0, 2, 1, 3"));
  EXPECT_THAT(Recognized(), IsEmpty());
}

TEST_F(AttentionRewriteTest, ReadsACacheAfterItsUpdate) {
  const int64_t updated =
      sketch_.Append(sketch_.Input({2, 128, 4, 64}), sketch_.Input({2, 1, 4, 64}));
  Finish(Softmax(Scores(Heads(), Transpose(updated, "0, 2, 1, 3"))), Heads());
  EXPECT_THAT(Recognized(), ElementsAre("attention"));
}

TEST_F(AttentionRewriteTest, AnErrorNamesTheCallersNode) {
  sketch_.Output(sketch_.Matmul(Softmax(Scores()), Heads()));
  sketch_.last_node().set_name("mix");
  const auto plan = Plan::Compile(sketch_.Build(), {}, {.disabled_kernels = {"math"}});
  EXPECT_THAT(plan.status().message(), HasSubstr("\"mix\": no kernel can run this attention"));
}

TEST_F(RewriteTest, GivesUpOnScoresWithManyPathsToNoProduct) {
  int64_t x = sketch_.Input({8, 8});
  for (int i = 0; i < 200; ++i) x = sketch_.Pointwise("ADD", {x, x});
  const int64_t softmax = sketch_.Node(absl::StrFormat("softmax { x: %d y: $ }", x));
  sketch_.Output(sketch_.Matmul(softmax, sketch_.Input({8, 8})));
  EXPECT_THAT(Recognized(), IsEmpty());
}

class NormRewriteTest : public RewriteTest {
 protected:
  int64_t Mean(int64_t x, int axis) {
    return sketch_.Node(absl::StrFormat(
        "reduce { mode: REDUCE_MODE_MEAN x: %d y: $ axes: %d keep_dims: true }", x, axis));
  }
  int64_t InverseRoot(int64_t x, int axis = 1) {
    return sketch_.Pointwise("RSQRT", {With("ADD", Mean(With("POW", x, 2), axis), 1e-6)});
  }
  int64_t Times(int64_t a, int64_t b) { return sketch_.Pointwise("MUL", {a, b}); }

  const int64_t x_ = sketch_.Input({8, 8});
};

TEST_F(NormRewriteTest, TakesTheWeights) {
  const int64_t centered = sketch_.Pointwise("SUB", {x_, Mean(x_, 1)});
  const int64_t scaled = Times(sketch_.Input({8}), Times(centered, InverseRoot(centered)));
  sketch_.Output(sketch_.Pointwise("ADD", {scaled, sketch_.Input({8})}));
  EXPECT_THAT(Recognized(), ElementsAre("LayerNorm"));
  EXPECT_THAT(Launches(), SizeIs(1));
}

TEST_F(NormRewriteTest, DoesNotTakeAMeanOfAnotherAxisForCentering) {
  const int64_t centered = sketch_.Pointwise("SUB", {x_, Mean(x_, 0)});
  sketch_.Output(Times(centered, InverseRoot(centered)));
  EXPECT_THAT(Recognized(), ElementsAre("RMSNorm"));
}

TEST_F(NormRewriteTest, LeavesALeadingAxis) {
  sketch_.Output(Times(x_, InverseRoot(x_, 0)));
  EXPECT_THAT(Recognized(), IsEmpty());
}

TEST_F(NormRewriteTest, LeavesStatisticsThatAreAnOutput) {
  sketch_.Output(Times(x_, sketch_.Output(InverseRoot(x_))));
  EXPECT_THAT(Recognized(), IsEmpty());
}

TEST_F(NormRewriteTest, LeavesTheStatisticsOfAnotherTensor) {
  sketch_.Output(Times(x_, InverseRoot(sketch_.Input({8, 8}))));
  EXPECT_THAT(Recognized(), IsEmpty());
}

class GeluRewriteTest : public RewriteTest {
 protected:
  void Gelu(int64_t divisor, double half = 0.5) {
    const int64_t x = sketch_.Input({8, 8});
    const int64_t erf = sketch_.Pointwise("ERF", {sketch_.Pointwise("DIV", {x, divisor})});
    sketch_.Output(With("MUL", sketch_.Pointwise("MUL", {x, With("ADD", erf, 1)}), half));
  }
};

TEST_F(GeluRewriteTest, TakesARoundedConstant) {
  Gelu(Constant(1.41421354));
  EXPECT_THAT(Recognized(), ElementsAre("GELU"));
}

TEST_F(GeluRewriteTest, LeavesConstantsThatAreOnlyNear) {
  Gelu(Constant(1.4142));
  Gelu(Constant(1.41421354), 0.500001);
  EXPECT_THAT(Recognized(), IsEmpty());
}

TEST_F(GeluRewriteTest, LeavesANumberThatACallCanChange) {
  Gelu(sketch_.Set(Constant(1.41421354), "is_runtime_value: true"));
  EXPECT_THAT(Recognized(), IsEmpty());
}

}  // namespace
}  // namespace kernelwire
