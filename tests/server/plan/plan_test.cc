#include "server/plan/plan.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "graph/validate/fault.h"
#include "gtest/gtest.h"
#include "server/device/named_devices.h"
#include "server/plan/data_fault.h"
#include "server/plan/explain.h"
#include "server/plan/lowering/lowering_table.h"
#include "tests/support/sketch.h"
#include "tests/support/status_is.h"

namespace kernelwire {
namespace {

using absl_testing::IsOk;
using testing::Contains;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;

// A graph, compiled.
class Compiled {
 public:
  explicit Compiled(const Sketch& sketch, const DeviceInfo& device = {},
                    const PlanOptions& options = {})
      : graph_(sketch.Build()), plan_(Plan::Compile(graph_, device, options).value()) {}

  const Plan& plan() const { return *plan_; }
  std::shared_ptr<const Variant> At(const std::vector<int64_t>& sizes) const {
    return plan_->GetOrPlanVariant(graph_, sizes).value();
  }
  v1::Explanation ExplainAtMaxima() const {
    return Explain(graph_, *plan_->FindVariant(graph_.symbol_maxima()));
  }

 private:
  Graph graph_;
  std::shared_ptr<const Plan> plan_;
};

// y = -(-x), with the inner result in the workspace unless it is fused.
Sketch TwoNegations(const std::vector<int64_t>& dims, std::string_view dim_names) {
  Sketch sketch;
  const int64_t x = sketch.Input(dims, absl::StrFormat("dim_names: %s", dim_names));
  sketch.Output(sketch.Pointwise("NEG", {sketch.Pointwise("NEG", {x})}));
  return sketch;
}

TEST(PlanTest, SizesShareAVariantUpToTheNextPowerOfTwo) {
  const Compiled compiled(TwoNegations({100, 64}, R"(["n", ""])"), {}, {.fuse = false});
  EXPECT_EQ(compiled.plan().FindVariant({{5}}), nullptr);
  const auto up_to_eight = compiled.At({5});
  EXPECT_EQ(compiled.plan().FindVariant({{8}}), up_to_eight);
  EXPECT_EQ(compiled.plan().FindVariant({{4}}), nullptr);

  for (const auto [n, rows] : {std::pair{0, 0}, {1, 1}, {2, 2}, {3, 4}, {64, 64}, {65, 100}}) {
    EXPECT_EQ(compiled.At({n})->workspace_bytes(), rows * 64 * 4) << n;
  }
}

TEST(PlanTest, AFusedResultTakesNoWorkspace) {
  EXPECT_EQ(Compiled(TwoNegations({100}, R"(["n"])")).At({100})->workspace_bytes(), 0);
}

TEST(PlanTest, StepsCountLaunchesAndNotNodes) {
  Sketch sketch;
  const int64_t x = sketch.View("transpose", sketch.Input({4, 4}), "permutation: [1, 0]");
  const std::vector<int64_t> parts(100, x);
  sketch.Output(sketch.Node(
      absl::StrFormat("concatenate { inputs: [%s] output: $ }", absl::StrJoin(parts, ", "))));
  EXPECT_EQ(Compiled(sketch).At({})->step_count(), 100);
}

TEST(PlanTest, ForgetsTheLeastRecentlyUsedVariant) {
  const Compiled compiled(TwoNegations({1024, 1024}, R"(["m", "n"])"));
  const int64_t size_with_one = compiled.plan().size_bytes();
  const auto idle = compiled.At({0, 0});
  const auto busy = compiled.At({0, 1});
  for (int bucket = 0; bucket < Plan::kMaxVariants; ++bucket) {
    compiled.At({1 << (bucket / 8), 1 << (bucket % 8)});
    ASSERT_EQ(compiled.At({0, 1}), busy);
  }
  EXPECT_EQ(compiled.plan().FindVariant({{0, 0}}), nullptr);
  EXPECT_THAT(idle->Enqueue({.sizes = {{0, 0}}}), IsOk());
  EXPECT_GT(compiled.plan().size_bytes(), size_with_one);
  EXPECT_LT(compiled.plan().size_bytes(), size_with_one * Plan::kMaxVariants);
}

TEST(PlanTest, AHugeWorkspaceAtTheMaximaDoesNotFailTheCompile) {
  const Compiled compiled(TwoNegations({1 << 22, 1 << 22}, R"(["m", "n"])"), {}, {.fuse = false});
  EXPECT_EQ(compiled.ExplainAtMaxima().workspace_bytes(), int64_t{1} << 46);
  EXPECT_EQ(compiled.At({8, 8})->workspace_bytes(), 256);
}

TEST(PlanTest, AGraphWithoutAKernelFailsToCompile) {
  const auto names = KernelNames(DeviceKind::kCpu);
  EXPECT_TRUE(std::ranges::is_sorted(names));
  const PlanOptions options = {.disabled_kernels = {names.begin(), names.end()}};
  EXPECT_THAT(Plan::Compile(TwoNegations({8}, R"(["n"])").Build(), {}, options),
              StatusIs(absl::StatusCode::kUnimplemented, HasSubstr("is disabled")));
}

TEST(PlanTest, ExplainsASharedPlanInEachCallersNames) {
  Sketch sketch = TwoNegations({8}, R"(["n"])");
  const auto plan = Plan::Compile(sketch.Build(), {});
  ASSERT_THAT(plan, IsOk());
  sketch.last_node().set_name("outer");
  sketch.proto().mutable_nodes()->SwapElements(0, 1);

  const v1::Explanation explanation = Explain(sketch.Build(), *(*plan)->FindVariant({{8}}));
  ASSERT_EQ(explanation.steps_size(), 1);
  EXPECT_THAT(explanation.steps(0).nodes(), ElementsAre("nodes[1]", R"(nodes[0] "outer")"));
}

TEST(PlanTest, ATransformerBlockOnAnH100CopiesNothing) {
  Sketch sketch;
  sketch.proto().set_io_data_type(v1::DATA_TYPE_FLOAT16);
  sketch.proto().set_intermediate_data_type(v1::DATA_TYPE_FLOAT16);
  const auto linear = [&](int64_t x, int64_t in, int64_t out) {
    return sketch.Pointwise("ADD",
                            {sketch.Matmul(x, sketch.Input({in, out})), sketch.Input({out})});
  };
  const int64_t x = sketch.Input({8, 1024, 768}, R"(dim_names: ["batch", "seq", ""])");
  const int64_t normed = sketch.Node(absl::StrFormat("layer_norm { x: %d y: $ }", x));
  const int64_t qkv = sketch.View("reshape", linear(normed, 768, 2304), "dims: [0, 0, 36, 64]");
  const auto heads = [&](int begin) {
    return sketch.View("slice", qkv,
                       absl::StrFormat("ranges { axis: 2 begin: %d end: %d }", begin, begin + 12));
  };
  const int64_t attended = sketch.Node(absl::StrFormat(
      "attention { q: %d k: %d v: %d o: $ causal: true }", heads(0), heads(12), heads(24)));
  const int64_t joined = sketch.View("reshape", attended, "dims: [0, 0, 768]");
  sketch.Output(sketch.Pointwise("GELU_TANH", {linear(joined, 768, 3072)}));

  const v1::Explanation explanation = Compiled(sketch, H100()).ExplainAtMaxima();
  std::vector<std::string> kernels;
  std::vector<std::string> notes;
  for (const v1::Explanation::Step& step : explanation.steps()) {
    if (step.kernel() != "view") kernels.push_back(step.kernel());
    notes.insert(notes.end(), step.notes().begin(), step.notes().end());
  }
  EXPECT_THAT(kernels, ElementsAre(testing::_, HasSubstr("cublas"), HasSubstr("hopper"),
                                   HasSubstr("cublas")));
  EXPECT_THAT(notes, Contains("fused: bias + GELU"));
  EXPECT_THAT(notes, testing::Not(Contains(HasSubstr("copied"))));
}

TEST(DescribeFaultTest, NamesTheNodeTheValueAndTheRange) {
  Sketch sketch = TwoNegations({8}, R"(["n"])");
  sketch.last_node().set_name("embed");
  const Graph graph = sketch.Build();
  EXPECT_THAT(DescribeFault(graph, {}), IsOk());

  const absl::Status status =
      DescribeFault(graph, {.kind = IndexKind::kPage, .node = 1, .value = -3, .max = 7});
  EXPECT_THAT(status, StatusIs(absl::StatusCode::kInvalidArgument,
                               R"(nodes[1] "embed": page number -3 is out of range: )"
                               "expected 0 to 7"));
  EXPECT_THAT(FaultsOf(status), ElementsAre(Field(&Fault::reason, Reason::kIndexOutOfRange)));
}

}  // namespace
}  // namespace kernelwire
