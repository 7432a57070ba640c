// Which nodes of a mixture of experts become one block on an H100. No GPU is needed.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/device/named_devices.h"
#include "server/plan/plan.h"
#include "tests/support/sketch.h"

namespace kernelwire {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Not;

constexpr int64_t kHidden = 1024;
constexpr int64_t kInner = 128;
constexpr int64_t kExperts = 32;
constexpr std::string_view kBlock = "expert_block";
constexpr std::string_view kGrouped = "grouped_matmul/hopper";
constexpr std::string_view kPointwise = "vector_pointwise";

// y = x + mixture(rms_norm(x)) in bfloat16, as kernelwire.models builds it.
class ExpertFusionTest : public testing::Test {
 protected:
  void Build(std::string_view activation = "SWISH", int64_t gate_begin = 0) {
    sketch_.proto().set_io_data_type(v1::DATA_TYPE_BFLOAT16);
    sketch_.proto().set_intermediate_data_type(v1::DATA_TYPE_BFLOAT16);
    const int64_t x = sketch_.Input({4096, kHidden}, R"(dim_names: ["tokens", ""])");
    y_ = sketch_.Output(Layer(x, activation, gate_begin));
  }

  int64_t Layer(int64_t x, std::string_view activation = "SWISH", int64_t gate_begin = 0) {
    const int64_t h = sketch_.Node(
        absl::StrFormat("rms_norm { x: %d scale: %d y: $ }", x, sketch_.Input({kHidden})));
    const int64_t logits = sketch_.Matmul(
        h, sketch_.Input({kHidden, kExperts}, absl::StrFormat("strides: [1, %d]", kHidden)));
    const int64_t best = sketch_.Node(absl::StrFormat("top_k { x: %d k: 4 values: $ }", logits));
    ids_ = best + 1000;
    sketch_.last_node().mutable_top_k()->set_indices(ids_);
    v1::Tensor& ids = *sketch_.proto().add_tensors();
    ids.set_uid(ids_);
    ids.set_data_type(v1::DATA_TYPE_INT32);
    ids.set_is_virtual(true);
    shares_ = sketch_.Node(absl::StrFormat("softmax { x: %d y: $ }", best));

    const int64_t both =
        Project(sketch_.View("reshape", h, "dims: [0, 1, -1]"), kHidden, 2 * kInner);
    const auto half = [&](int64_t begin) {
      return sketch_.View(
          "slice", both,
          absl::StrFormat("ranges { axis: 2 begin: %d end: %d }", begin, begin + kInner));
    };
    const int64_t gate = sketch_.Pointwise(activation, {half(gate_begin)});
    terms_ = Project(sketch_.Pointwise("MUL", {gate, half(kInner - gate_begin)}), kInner, kHidden);
    const int64_t weighted =
        sketch_.Pointwise("MUL", {terms_, sketch_.View("reshape", shares_, "dims: [0, 0, 1]")});
    const int64_t sum = sketch_.Node(
        absl::StrFormat("reduce { mode: REDUCE_MODE_SUM x: %d axes: 1 y: $ }", weighted));
    return sketch_.Pointwise("ADD", {x, sum});
  }

  int64_t Project(int64_t a, int64_t k, int64_t n) {
    const int64_t b =
        sketch_.Input({kExperts, k, n}, absl::StrFormat("strides: [%d, 1, %d]", k * n, k));
    return sketch_.Node(
        absl::StrFormat("grouped_matmul { a: %d b: %d groups: %d c: $ }", a, b, ids_));
  }

  // Without views.
  std::vector<std::string> KernelsAt(int64_t tokens, const PlanOptions& options = {}) const {
    const Graph graph = sketch_.Build();
    const auto plan = Plan::Compile(graph, H100(), options).value();
    const auto variant = plan->GetOrPlanVariant(graph, {{tokens}}).value();
    std::vector<std::string> kernels;
    size_t nodes = 0;
    for (const Choice& choice : variant->choices()) {
      if (choice.kernel != "view") kernels.push_back(choice.kernel);
      nodes += choice.nodes.size();
    }
    EXPECT_EQ(nodes, graph.nodes().size()) << "each node must be explained once";
    return kernels;
  }

  Sketch sketch_;
  int64_t y_ = 0;
  int64_t ids_ = 0;
  int64_t shares_ = 0;
  int64_t terms_ = 0;
};

TEST_F(ExpertFusionTest, AllButTheNormAndTheRouterIsOneBlock) {
  Build();
  EXPECT_THAT(KernelsAt(4096), ElementsAre(testing::_, testing::_, kBlock));
}

TEST_F(ExpertFusionTest, FewTokensNeedNoLaunchForTheirNorm) {
  Build();
  EXPECT_THAT(KernelsAt(1), ElementsAre("skinny_matmul", kBlock));
  for (const int64_t tokens : {2, 64, 512}) {
    EXPECT_THAT(KernelsAt(tokens), ElementsAre("narrow_matmul", kBlock));
  }
}

TEST_F(ExpertFusionTest, AResidualMayComeFromTheBlockBefore) {
  Build();
  sketch_.Output(Layer(y_));
  EXPECT_THAT(KernelsAt(1), ElementsAre("skinny_matmul", kBlock, "skinny_matmul", kBlock));
}

TEST_F(ExpertFusionTest, ATopKWhoseWeightsAreOutputsStaysOutside) {
  Build();
  sketch_.Output(shares_);
  EXPECT_THAT(KernelsAt(64), testing::IsSupersetOf({"top_k", "expert_block"}));
  EXPECT_EQ(KernelsAt(64).back(), kBlock);
}

TEST_F(ExpertFusionTest, ABlockEndsAtAResultThatIsAnOutput) {
  Build();
  sketch_.Output(terms_);
  EXPECT_THAT(KernelsAt(64), Contains(kBlock));
  EXPECT_EQ(KernelsAt(64).back(), kPointwise);
}

TEST_F(ExpertFusionTest, AnotherActivationRunsBetweenTwoGroupedMatmuls) {
  Build("TANH");
  EXPECT_THAT(KernelsAt(64), Contains(kGrouped).Times(2));
}

TEST_F(ExpertFusionTest, TheGateMustBeTheFirstHalf) {
  Build("SWISH", kInner);
  EXPECT_THAT(KernelsAt(64), Not(Contains(kBlock)));
}

TEST_F(ExpertFusionTest, ThePortableKernelRunsWhenHoppersAreDisabled) {
  Build();
  EXPECT_THAT(KernelsAt(64, {.disabled_kernels = {"expert_block", "grouped_matmul/hopper"}}),
              Contains("grouped_matmul").Times(2));
}

}  // namespace
}  // namespace kernelwire
