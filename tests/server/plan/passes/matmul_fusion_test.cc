// Prologue and epilogue fusion into an H100's matmul kernels. No GPU is needed.

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/device/named_devices.h"
#include "server/plan/lowering/lowering_table.h"
#include "server/plan/passes/variant_planner.h"
#include "server/plan/plan.h"
#include "tests/support/sketch.h"

namespace kernelwire {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::UnorderedElementsAre;

constexpr int64_t kHidden = 4096;
constexpr std::string_view kSkinny = "skinny_matmul";
constexpr std::string_view kSwapAb = "swap_ab_matmul";
constexpr std::string_view kTiled = "tiled_matmul";
constexpr std::string_view kPointwise = "vector_pointwise";
constexpr std::string_view kInt32 = "data_type: DATA_TYPE_INT32";

struct Summary {
  std::vector<std::string> kernels;  // Without views.
  std::vector<std::string> notes;
  size_t nodes = 0;
  int64_t workspace_bytes = 0;
};

// Builds bfloat16 layers on x, which is [batch <= 4096, 1, kHidden].
class MatmulFusionTest : public testing::Test {
 protected:
  MatmulFusionTest() {
    sketch_.proto().set_io_data_type(v1::DATA_TYPE_BFLOAT16);
    sketch_.proto().set_intermediate_data_type(v1::DATA_TYPE_BFLOAT16);
  }

  int64_t PerSequence(std::vector<int64_t> dims, std::string_view fields = "") {
    std::string names = R"(dim_names: "batch")";
    for (size_t axis = 0; axis < dims.size(); ++axis) names += R"( dim_names: "")";
    dims.insert(dims.begin(), 4096);
    return sketch_.Input(dims, absl::StrCat(names, " ", fields));
  }

  int64_t Linear(int64_t x, int64_t size_k, int64_t columns) {
    return sketch_.Matmul(
        x, sketch_.Input({size_k, columns}, absl::StrFormat("strides: [1, %d]", size_k)));
  }

  int64_t Norm(int64_t x) {
    return sketch_.Node(
        absl::StrFormat("rms_norm { x: %d scale: %d y: $ }", x, sketch_.Input({kHidden})));
  }

  int64_t Range(int64_t x, int64_t begin, int64_t end) {
    return sketch_.View("slice", x,
                        absl::StrFormat("ranges { axis: 2 begin: %d end: %d }", begin, end));
  }

  int64_t Heads(int64_t x) { return sketch_.View("reshape", x, "dims: [0, 1, -1, 128]"); }

  int64_t Rope(int64_t x, std::string_view position_type = kInt32) {
    return sketch_.Node(absl::StrFormat("rope { x: %d cos: %d sin: %d positions: %d y: $ }", x,
                                        sketch_.Input({64, 64}), sketch_.Input({64, 64}),
                                        PerSequence({1}, position_type)));
  }

  int64_t Cache() { return PerSequence({64, 8, 128}); }

  int64_t SwiGlu(int64_t x, int64_t inner) {
    const int64_t h = Linear(x, kHidden, 2 * inner);
    return sketch_.Pointwise(
        "MUL", {sketch_.Pointwise("SWISH", {Range(h, 0, inner)}), Range(h, inner, 2 * inner)});
  }

  int64_t LlamaLayer(int64_t x) {
    const int64_t qkv = Heads(Linear(Norm(x), kHidden, 48 * 128));
    const int64_t qk = Rope(Range(qkv, 0, 40));
    const int64_t k = sketch_.Append(Cache(), Range(qk, 32, 40));
    const int64_t v = sketch_.Append(Cache(), Range(qkv, 40, 48));
    const int64_t o = sketch_.Node(
        absl::StrFormat("attention { q: %d k: %d v: %d o: $ }", Range(qk, 0, 32), k, v));
    const int64_t joined = sketch_.View("reshape", o, "dims: [0, 1, -1]");
    x = sketch_.Pointwise("ADD", {x, Linear(joined, kHidden, kHidden)});
    return sketch_.Pointwise("ADD", {x, Linear(SwiGlu(Norm(x), 14336), 14336, kHidden)});
  }

  Summary PlanAt(int64_t batch, const PlanOptions& options = {}) const {
    const Graph graph = sketch_.Build();
    const auto variant =
        Plan::Compile(graph, gpu_, options).value()->GetOrPlanVariant(graph, {{batch}}).value();
    Summary summary = {.workspace_bytes = variant->workspace_bytes()};
    for (const Choice& choice : variant->choices()) {
      if (choice.kernel != "view") summary.kernels.push_back(choice.kernel);
      summary.notes.insert(summary.notes.end(), choice.notes.begin(), choice.notes.end());
      summary.nodes += choice.nodes.size();
    }
    EXPECT_EQ(summary.nodes, graph.nodes().size()) << "each node must be explained once";
    return summary;
  }

  DeviceInfo gpu_ = H100();
  Sketch sketch_;
  const int64_t x_ = PerSequence({1, kHidden});
};

TEST_F(MatmulFusionTest, ADecodeLayerIsFourMatmulsAndAttention) {
  sketch_.Output(LlamaLayer(x_));
  const Summary plan = PlanAt(1);
  EXPECT_THAT(plan.kernels,
              ElementsAre(kSkinny, "flash_attn/hopper/decode", kSkinny, kSkinny, kSkinny));
  std::vector<std::string> fusions = plan.notes;
  std::erase_if(fusions, [](const std::string& note) { return !note.starts_with("fused"); });
  EXPECT_THAT(fusions, ElementsAre("fused: RoPE", "fused: cache append", "fused: cache append",
                                   "fused: RMSNorm", "fused: residual", "fused: Swish + gate",
                                   "fused: RMSNorm", "fused: residual"));
}

TEST_F(MatmulFusionTest, SeveralRowsAreNormalizedApart) {
  sketch_.Output(LlamaLayer(x_));
  const Summary plan = PlanAt(16);
  EXPECT_THAT(plan.kernels, ElementsAre("row_norm", kSwapAb, "flash_attn/hopper/decode", kSwapAb,
                                        "row_norm", kSwapAb, kSwapAb));
  EXPECT_THAT(plan.notes, Contains(HasSubstr("not fused: RMSNorm")).Times(2));
  EXPECT_EQ(PlanAt(2).kernels, plan.kernels);
  EXPECT_EQ(PlanAt(128).kernels, plan.kernels);
}

TEST_F(MatmulFusionTest, ALargeProductLeavesTheSkinnyKernelWithItsSecondRow) {
  for (const int64_t columns : {1024, 4096}) sketch_.Output(Linear(x_, kHidden, columns));
  EXPECT_THAT(PlanAt(1).kernels, ElementsAre(kSkinny, kSkinny));
  EXPECT_THAT(PlanAt(2).kernels, UnorderedElementsAre(kSkinny, kSwapAb));
}

TEST_F(MatmulFusionTest, SoDoQuantizedWeightsOfAnySize) {
  const int64_t weights = sketch_.Input({64, kHidden}, "data_type: DATA_TYPE_INT4");
  sketch_.Output(sketch_.Matmul(x_, sketch_.View("transpose", weights, "permutation: [1, 0]")));
  EXPECT_THAT(PlanAt(1).kernels, ElementsAre(kSkinny));
  EXPECT_THAT(PlanAt(2).kernels, ElementsAre(kSwapAb));
  EXPECT_THAT(PlanAt(4096).kernels, ElementsAre(kSwapAb));
}

TEST_F(MatmulFusionTest, ManyRowsFuseOnlyTheGateAndTheResidualsIntoMatmuls) {
  sketch_.Output(LlamaLayer(x_));
  EXPECT_THAT(PlanAt(4096).kernels,
              ElementsAre("rms_norm", "cublaslt", "rope_append", "flash_attn/hopper/decode",
                          "cublaslt", "rms_norm", kTiled, "cublaslt"));
}

TEST_F(MatmulFusionTest, AResidualDoesNotTakeAProductFromAFasterKernel) {
  const int64_t weights = sketch_.Input({kHidden, kHidden}, "data_type: DATA_TYPE_INT4");
  const int64_t product =
      sketch_.Matmul(x_, sketch_.View("transpose", weights, "permutation: [1, 0]"));
  const int64_t unaligned = Range(PerSequence({1, kHidden + 1}), 1, kHidden + 1);
  sketch_.Output(sketch_.Pointwise("ADD", {unaligned, product}));
  EXPECT_THAT(PlanAt(64).kernels, ElementsAre(kSwapAb, HasSubstr("pointwise")));
}

TEST_F(MatmulFusionTest, WhatOnlyAnEmptyResultNeedsIsNotComputed) {
  const int64_t bias = sketch_.Pointwise("EXP", {sketch_.Input({kHidden})});
  sketch_.Output(sketch_.Node(absl::StrFormat("rms_norm { x: %d scale: %d y: $ }", x_, bias)));
  EXPECT_THAT(PlanAt(1).kernels, ElementsAre(kPointwise, "row_norm"));
  EXPECT_THAT(PlanAt(0).notes, Contains(HasSubstr("dropped")));
}

TEST_F(MatmulFusionTest, WithoutAKernelNothingIsFused) {
  sketch_.Output(SwiGlu(Norm(x_), 11008));
  const auto is_apart = ElementsAre("rms_norm", "cublaslt", kPointwise);
  EXPECT_THAT(PlanAt(129).kernels, ElementsAre("row_norm", "cublaslt", kPointwise));
  EXPECT_THAT(PlanAt(129).notes, Contains("fused: 2 pointwise nodes"));
  EXPECT_THAT(PlanAt(1, {.disabled_kernels = {"skinny_matmul", "row_norm"}}).kernels, is_apart);
  gpu_.compute_capability = 80;
  EXPECT_THAT(PlanAt(1).kernels, is_apart);
  EXPECT_THAT(PlanAt(4096).kernels, is_apart);
}

TEST_F(MatmulFusionTest, TheFlagTurnsFusionOff) {
  sketch_.Output(SwiGlu(Norm(x_), 14336));
  EXPECT_THAT(PlanAt(1, {.fuse = false}).kernels,
              ElementsAre("row_norm", kSkinny, kPointwise, kPointwise));
}

TEST_F(MatmulFusionTest, WhatIsNeverStoredTakesNoWorkspace) {
  sketch_.Output(SwiGlu(x_, 11008));
  EXPECT_EQ(PlanAt(4096).workspace_bytes, 0);
  EXPECT_EQ(PlanAt(1).workspace_bytes, 0);
  EXPECT_EQ(PlanAt(64).workspace_bytes, 0);
  EXPECT_EQ(PlanAt(256).workspace_bytes, 256 * 2 * 11008 * 2);
}

TEST_F(MatmulFusionTest, AFusedLaunchNeverWritesOverItsInputs) {
  // Unfused, the gate's result could take the place of `rows`, which only the norm reads.
  const int64_t rows = sketch_.Pointwise("NEG", {x_});
  sketch_.Output(Linear(SwiGlu(Norm(rows), kHidden), kHidden, 64));
  const Summary plan = PlanAt(1);
  EXPECT_THAT(plan.kernels, ElementsAre(kPointwise, kSkinny, kSkinny));
  EXPECT_EQ(plan.workspace_bytes, 2 * kHidden * 2);
}

TEST_F(MatmulFusionTest, AnOpThatIsRefusedDoesNotHoldBackTheOthers) {
  const int64_t heads = Heads(Linear(x_, kHidden, 16 * 128));
  sketch_.Append(Cache(), Rope(Range(heads, 0, 8), "data_type: DATA_TYPE_INT64"));
  sketch_.Append(Cache(), Range(heads, 8, 16));
  const Summary plan = PlanAt(2);
  EXPECT_THAT(plan.kernels, ElementsAre(kSwapAb, "rope", "cache_append"));
  EXPECT_THAT(plan.notes, Contains(HasSubstr("RoPE needs int32 positions")));
}

TEST_F(MatmulFusionTest, AThirdAppendStaysApart) {
  const int64_t heads = Heads(Linear(x_, kHidden, 8 * 128));
  for (int append = 0; append < 3; ++append) sketch_.Append(Cache(), heads);
  EXPECT_THAT(PlanAt(2).kernels, ElementsAre(kSkinny, "cache_append"));
}

TEST_F(MatmulFusionTest, AnAppendDoesNotPassAReaderOfTheOldCache) {
  const int64_t heads = Heads(Linear(x_, kHidden, 8 * 128));
  const int64_t cache = Cache();
  // This reads the product too, so the matmul cannot wait for the append either.
  sketch_.Output(sketch_.Pointwise("SUB", {cache, heads}));
  sketch_.Append(cache, heads);
  EXPECT_THAT(PlanAt(2).kernels, ElementsAre(kSkinny, kPointwise, "cache_append"));
}

TEST_F(MatmulFusionTest, AMatmulDoesNotWaitForAResidualPastAnUpdateOfItsInput) {
  const int64_t cache = PerSequence({1, 8, 128});
  const int64_t product = Linear(cache, 128, 128);
  sketch_.Output(
      sketch_.Pointwise("ADD", {product, sketch_.Append(cache, PerSequence({1, 8, 128}))}));
  EXPECT_THAT(PlanAt(1).kernels, ElementsAre(kSkinny, "cache_append", kPointwise));
}

TEST_F(MatmulFusionTest, RopeSeesTheRoundedNumbersOfAnOutput) {
  sketch_.Output(Rope(Heads(sketch_.Output(Linear(x_, kHidden, 8 * 128)))));
  EXPECT_THAT(PlanAt(2).kernels, ElementsAre(kSkinny, "rope"));
}

TEST_F(MatmulFusionTest, ANodeThatAsksForMorePrecisionStaysApart) {
  const int64_t normed = Norm(x_);
  sketch_.last_node().set_compute_data_type(v1::DATA_TYPE_FLOAT64);
  sketch_.Output(Linear(normed, kHidden, 64));
  EXPECT_THAT(PlanAt(1).kernels, ElementsAre("rms_norm", kSkinny));
}

TEST_F(MatmulFusionTest, WeightsThatAreContiguousTheOtherWayStayWithBlas) {
  sketch_.Output(sketch_.Matmul(Norm(x_), sketch_.Input({kHidden, 64})));
  const Summary plan = PlanAt(1);
  EXPECT_THAT(plan.kernels, ElementsAre("row_norm", "cublaslt"));
  EXPECT_THAT(plan.notes, Contains(HasSubstr("b needs contiguous columns")));
  EXPECT_THAT(plan.notes, Not(Contains(HasSubstr("not fused"))));
}

TEST_F(MatmulFusionTest, AGateIsTiledOnlyIfFewBlocksIdle) {
  sketch_.Output(SwiGlu(x_, 11008));
  // 172 tiles take two waves on 132 SMs, and 344 take three.
  EXPECT_THAT(PlanAt(256).kernels, ElementsAre("cublaslt", kPointwise));
  EXPECT_THAT(PlanAt(512).kernels, ElementsAre(kTiled));
}

TEST_F(MatmulFusionTest, AnOddRowOfTilesTakesAsLongAsTwo) {
  // Both have a tile for each SM, but the second needs 72 clusters.
  for (const auto [rows, columns] : {std::pair{12 * 128, 11 * 256}, {11 * 128, 12 * 256}}) {
    const int64_t product = Linear(sketch_.Input({rows, 2048}), 2048, columns);
    sketch_.Output(sketch_.Pointwise("ADD", {product, sketch_.Input({rows, columns})}));
  }
  EXPECT_THAT(PlanAt(1).kernels, UnorderedElementsAre(kTiled, "cublaslt"));
}

TEST_F(MatmulFusionTest, AShortKIsTiledWhereThatSavesAPass) {
  const int64_t x = PerSequence({1, 2048});
  sketch_.Output(sketch_.Pointwise("ADD", {x, Linear(x, 2048, 2048)}));
  sketch_.Output(sketch_.Pointwise("GELU", {Linear(x, 2048, 64)}));
  sketch_.Output(sketch_.Pointwise("GELU_TANH", {Linear(x, 2048, 64)}));
  EXPECT_THAT(PlanAt(256).kernels, UnorderedElementsAre(kTiled, "cublaslt", "cublaslt"));
  EXPECT_THAT(PlanAt(32).notes, Contains("fused: exact GELU"));
  gpu_.compute_capability = 80;
  EXPECT_THAT(PlanAt(32).notes, Not(Contains(HasSubstr("exact GELU"))));
}

TEST_F(MatmulFusionTest, ABareProductIsTiledOnlyIfItIsSmall) {
  sketch_.Output(Linear(PerSequence({1, 512}), 512, 2048));
  EXPECT_THAT(PlanAt(2048).kernels, ElementsAre(kTiled));
  EXPECT_THAT(PlanAt(4096).kernels, ElementsAre("cublaslt"));
}

TEST_F(MatmulFusionTest, ManyShortRowsDoNotGetABlockEach) {
  sketch_.Output(sketch_.Node(absl::StrFormat("rms_norm { x: %d y: $ }", PerSequence({1, 128}))));
  EXPECT_THAT(PlanAt(16).kernels, ElementsAre("row_norm"));
  EXPECT_THAT(PlanAt(17).kernels, ElementsAre("rms_norm"));
}

TEST_F(MatmulFusionTest, ThousandsOfRowsDoNotGetABlockEach) {
  sketch_.Output(sketch_.Node(absl::StrFormat("rms_norm { x: %d y: $ }", PerSequence({1, 384}))));
  EXPECT_THAT(PlanAt(2048).kernels, ElementsAre("row_norm"));
  EXPECT_THAT(PlanAt(4096).kernels, ElementsAre("rms_norm"));
}

TEST_F(MatmulFusionTest, MillionsOfElementsTakeThePortableNorm) {
  sketch_.Output(sketch_.Node(absl::StrFormat("rms_norm { x: %d y: $ }", PerSequence({1, 4096}))));
  EXPECT_THAT(PlanAt(1024).kernels, ElementsAre("row_norm"));
  EXPECT_THAT(PlanAt(2048).kernels, ElementsAre("rms_norm"));
}

TEST_F(MatmulFusionTest, FewColumnsOfALongKStayWithBlas) {
  constexpr int64_t kDepth = 1 << 20;
  const int64_t x = PerSequence({kDepth});
  for (const int64_t columns : {32, 512}) sketch_.Output(Linear(x, kDepth, columns));
  EXPECT_THAT(PlanAt(16).kernels, UnorderedElementsAre("cublaslt", kSwapAb));
}

absl::Status NoteWhatIsReadOnly(const Operation& operation, VariantBuilder& builder) {
  builder.Note(builder.IsReadOnly(WeightsOf(operation).b) ? "read-only" : "written");
  return absl::OkStatus();
}

TEST(ReadOnlyTest, OnlyInputsThatNoStepWritesMayBeFetchedEarly) {
  Sketch sketch;
  const int64_t x = sketch.Input({4, 4});
  const int64_t cache = sketch.Input({1, 1, 4, 4});
  const int64_t input = sketch.View("transpose", sketch.Input({4, 4}), "permutation: [1, 0]");
  const int64_t output = sketch.Output(sketch.Matmul(x, input));
  const int64_t intermediate = sketch.Matmul(x, output);
  const int64_t old_rows = sketch.Matmul(sketch.Matmul(x, intermediate), cache);
  sketch.Append(cache, old_rows);

  std::vector<Lowering> table = {{v1::Node::kMatmul, "probe", nullptr, NoteWhatIsReadOnly}};
  const Lowerings others = LoweringTable(DeviceKind::kCpu);
  table.insert(table.end(), others.begin(), others.end());
  const Planned planned(sketch);
  const DeviceInfo device;
  const auto parts = PlanVariant(planned.graph, planned.program, {device, table, {}, {}});
  std::vector<std::string> answers;
  for (const Choice& choice : parts.value().choices) {
    if (choice.kernel == "probe") answers.push_back(choice.notes.front());
  }
  EXPECT_THAT(answers, ElementsAre("read-only", "written", "written", "written"));
}

}  // namespace
}  // namespace kernelwire
