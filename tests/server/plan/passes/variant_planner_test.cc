// Kernel choice and Variant::Enqueue, over tables of made-up kernels.

#include "server/plan/passes/variant_planner.h"

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/status_matchers.h"
#include "gmock/gmock.h"
#include "graph/validate/fault.h"
#include "gtest/gtest.h"
#include "tests/support/sketch.h"
#include "tests/support/status_is.h"

namespace kernelwire {
namespace {

using absl_testing::IsOk;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;

absl::Status DeclineAll(const Operation& /*operation*/, const VariantBuilder& /*builder*/) {
  return absl::UnimplementedError("needs float16");
}

// Its step fails, which shows that it ran.
absl::Status LowerToTripwire(const Operation& /*operation*/, VariantBuilder& builder) {
  builder.Emit([](const StepContext& /*context*/) { return absl::AbortedError("ran"); });
  return absl::OkStatus();
}

absl::Status PackX(const Operation& operation, VariantBuilder& builder) {
  const auto x = static_cast<ValueId>(operation.node.softmax().x());
  return builder.Contiguous(x, DataType::kFloat16, "x").status();
}

constexpr Lowering kPicky = {v1::Node::kSoftmax, "picky", DeclineAll, LowerToTripwire};
constexpr Lowering kFast = {v1::Node::kSoftmax, "fast", nullptr, LowerToTripwire};
constexpr Lowering kPacking = {v1::Node::kSoftmax, "packing", nullptr, PackX};
constexpr Lowering kCopy = {v1::Node::kPointwise, "copy", nullptr, LowerToTripwire};

// One softmax over [n <= 64, 8].
class VariantPlannerTest : public testing::Test {
 protected:
  VariantPlannerTest() {
    sketch_.Input({64, 8}, R"(dim_names: ["n", ""])");
    sketch_.Output(sketch_.Node(R"(name: "weights" softmax { x: 0 y: $ })"));
  }

  absl::StatusOr<Variant> PlanWith(const std::vector<Lowering>& table,
                                   const std::vector<std::string>& disabled = {},
                                   int64_t largest = 64) {
    const Planned planned(sketch_);
    const DeviceInfo device;
    ABSL_ASSIGN_OR_RETURN(
        Variant::Parts parts,
        PlanVariant(planned.graph, planned.program, {device, table, disabled, {&largest, 1}}));
    return absl::StatusOr<Variant>(std::in_place, std::move(parts));
  }

  static absl::Status RunAt(const Variant& variant, int64_t n) {
    return variant.Enqueue({.sizes = {&n, 1}});
  }

  Sketch sketch_;
};

TEST_F(VariantPlannerTest, TakesTheFirstKernelThatAcceptsAndNotesTheOthers) {
  const auto variant = PlanWith({kCopy, kPicky, kPacking, kFast, kPicky}, {"packing"});
  ASSERT_THAT(variant, IsOk());
  EXPECT_EQ(variant->choices()[0].kernel, "fast");
  EXPECT_THAT(variant->choices()[0].notes,
              ElementsAre("picky declined: needs float16", "packing is disabled"));
}

TEST_F(VariantPlannerTest, GivesEachKernelsReasonWhenNoneIsLeft) {
  const absl::Status status = PlanWith({kPicky, kFast}, {"fast"}).status();
  EXPECT_THAT(status, StatusIs(absl::StatusCode::kUnimplemented,
                               R"(nodes[0] "weights": no kernel can run this softmax: )"
                               "picky declined: needs float16; fast is disabled"));
  EXPECT_THAT(FaultsOf(status), ElementsAre(Field(&Fault::reason, Reason::kNoKernel)));
}

TEST_F(VariantPlannerTest, ALoweringsOwnCopiesComeFromTheSameTable) {
  const auto variant = PlanWith({kPacking, kCopy});
  ASSERT_THAT(variant, IsOk());
  EXPECT_THAT(variant->choices()[0].notes,
              ElementsAre("copied x: the kernel takes contiguous float16", "runs copy"));
  EXPECT_EQ(variant->workspace_bytes(), 64 * 8 * 2);

  EXPECT_THAT(PlanWith({kPacking, kCopy}, {"copy"}).status(),
              StatusIs(absl::StatusCode::kUnimplemented, HasSubstr("copy is disabled")));
}

TEST_F(VariantPlannerTest, SkipsAnOperationWhoseOutputsAreEmpty) {
  const auto variant = PlanWith({kFast});
  ASSERT_THAT(variant, IsOk());
  EXPECT_THAT(RunAt(*variant, 3), StatusIs(absl::StatusCode::kAborted));
  EXPECT_THAT(RunAt(*variant, 0), IsOk());
}

TEST_F(VariantPlannerTest, AsksNoKernelAboutOutputsThatAreAlwaysEmpty) {
  const auto variant = PlanWith({kPicky}, {}, /*largest=*/0);
  ASSERT_THAT(variant, IsOk());
  EXPECT_THAT(variant->choices()[0].notes, ElementsAre(HasSubstr("outputs are empty")));
}

TEST_F(VariantPlannerTest, RefusesATemporaryWhoseSizeOverflows) {
  const auto lower = [](const Operation& /*operation*/, VariantBuilder& builder) {
    builder.Temporary(DataType::kFloat32, {Dim::Symbol(0), int64_t{1} << 58});
    return absl::OkStatus();
  };
  EXPECT_THAT(PlanWith({{v1::Node::kSoftmax, "greedy", nullptr, lower}}).status(),
              StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("overflows")));
}

TEST_F(VariantPlannerTest, RefusesAViewThatStartsInsideAByte) {
  const auto lower = [](const Operation& /*operation*/, VariantBuilder& builder) {
    builder.View(builder.Temporary(DataType::kInt4, {8}), {4}, {1}, 1);
    return absl::OkStatus();
  };
  EXPECT_THAT(PlanWith({{v1::Node::kSoftmax, "nibbling", nullptr, lower}}).status(),
              StatusIs(absl::StatusCode::kUnimplemented, HasSubstr("int8 would work")));
}

}  // namespace
}  // namespace kernelwire
