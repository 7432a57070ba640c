#include "graph/ir/epilogue.h"

#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/parse_graph.h"

namespace kernelwire {
namespace {

using enum Activation;

std::optional<Epilogue> Map(std::string_view mode, bool has_bias) {
  const auto pointwise = ParseText<v1::Pointwise>("mode: POINTWISE_MODE_" + std::string(mode));
  return EpilogueFor(&pointwise, has_bias);
}

class EpilogueMap : public testing::TestWithParam<bool> {
 protected:
  const bool bias_ = GetParam();
};
INSTANTIATE_TEST_SUITE_P(WithAndWithoutBias, EpilogueMap, testing::Bool());

TEST_P(EpilogueMap, NoNodeLeavesOnlyTheBias) {
  EXPECT_EQ(EpilogueFor(nullptr, bias_), (Epilogue{bias_, kNone}));
}

TEST_P(EpilogueMap, ReluClippedAtZeroIsRelu) {
  EXPECT_EQ(Map("RELU relu_lower_clip: 0", bias_), (Epilogue{bias_, kRelu}));
}

TEST_P(EpilogueMap, ReluWithBothClipsIsAClamp) {
  EXPECT_EQ(Map("RELU relu_lower_clip: 0 relu_upper_clip: 6", bias_),
            (Epilogue{bias_, kClamp, 0, 6}));
  EXPECT_EQ(Map("RELU relu_lower_clip: -1 relu_upper_clip: 1", bias_),
            (Epilogue{bias_, kClamp, -1, 1}));
}

TEST_P(EpilogueMap, TanhGeluIsGelu) {
  EXPECT_EQ(Map("GELU_TANH", bias_), (Epilogue{bias_, kGeluTanh}));
}

TEST_P(EpilogueMap, SwishWithBetaOneIsSwish) {
  EXPECT_EQ(Map("SWISH swish_beta: 1", bias_), (Epilogue{bias_, kSwish}));
  EXPECT_EQ(Map("SWISH", bias_), (Epilogue{bias_, kSwish}));
}

TEST_P(EpilogueMap, NothingElseIsOne) {
  for (const std::string_view mode :
       {"RELU", "RELU relu_lower_clip: 0.5", "RELU relu_upper_clip: 6",
        "RELU relu_lower_clip: 0 relu_slope: 0.1", "SWISH swish_beta: 2", "GELU", "ADD",
        "IDENTITY"}) {
    EXPECT_EQ(Map(mode, bias_), std::nullopt) << mode;
  }
}

TEST_P(EpilogueMap, AGraphMakesAPlainReluFuse) {
  const Graph graph = ParseGraph(R"(
      tensors {uid: 1 dims: 4} tensors {uid: 2}
      nodes {pointwise {mode: POINTWISE_MODE_RELU inputs: 1 output: 2}})");
  EXPECT_EQ(EpilogueFor(&graph.nodes()[0].pointwise(), bias_), (Epilogue{bias_, kRelu}));
}

}  // namespace
}  // namespace kernelwire
