#include <cstdint>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/sketch.h"

namespace kernelwire {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

constexpr std::string_view kNamedRows = R"(dim_names: ["n", ""])";
constexpr std::string_view kSwap = "permutation: [1, 0]";

// Reads `uid` with a node that is not a view.
void Use(Sketch& sketch, int64_t uid) { sketch.Output(sketch.Pointwise("NEG", {uid})); }

TEST(ValueTest, DimensionsOfSizeOneDoNotCount) {
  const Dim n = Dim::Symbol(0);
  Value value = {.type = DataType::kFloat16, .dims = {n, 1, 8}, .strides = {8, 3, 1}};
  value.alignment_bytes = 32;
  EXPECT_TRUE(value.IsContiguous());
  EXPECT_TRUE(value.HasAlignedRows(16));
  EXPECT_FALSE(value.HasAlignedRows(32));

  value.strides = {16, 3, 1};
  EXPECT_FALSE(value.IsContiguous());
  EXPECT_TRUE(value.HasAlignedRows(32));
  value.alignment_bytes = 8;
  EXPECT_FALSE(value.HasAlignedRows(16));
}

TEST(DropUnusedTest, KeepsOnlyWhatLeadsToAnOutputOrAnUpdate) {
  Sketch sketch;
  const int64_t x = sketch.Input({1, 1, 2, 4});
  sketch.Pointwise("EXP", {sketch.Pointwise("ABS", {x})});
  sketch.Append(sketch.Input({1, 8, 2, 4}), sketch.Pointwise("NEG", {x}));
  const Planned planned(sketch);
  EXPECT_THAT(planned.Ops(),
              UnorderedElementsAre("dropped", "dropped", "pointwise", "cache_append"));
  EXPECT_THAT(planned.Notes(), Contains("dropped: no output depends on it"));
}

TEST(LayoutsTest, SplittingHeadsOffAFusedProjectionCopiesNothing) {
  Sketch sketch;
  const int64_t qkv = sketch.Input({64, 96}, absl::StrCat(kNamedRows, " alignment: 256"));
  const int64_t k = sketch.View("slice", qkv, "ranges { axis: 1 begin: 32 end: 64 }");
  const int64_t heads = sketch.View("reshape", k, "dims: [0, 4, 8]");
  const int64_t by_head = sketch.View("transpose", heads, "permutation: [1, 0, 2]");
  Use(sketch, by_head);
  const Planned planned(sketch);

  EXPECT_THAT(planned.Ops(), ElementsAre("view", "view", "view", "pointwise"));
  EXPECT_TRUE(planned.ShareStorage(by_head, qkv));
  EXPECT_THAT(planned.value(by_head).strides, ElementsAre(8, 96, 1));
  EXPECT_EQ(planned.program.values.offset(planned.id(by_head)), 32);
  EXPECT_EQ(planned.value(by_head).alignment_bytes, 128);
}

TEST(LayoutsTest, AlignmentHoldsAtEverySize) {
  Sketch sketch;
  const int64_t x = sketch.Input({64, 6}, absl::StrCat(kNamedRows, " alignment: 64"));
  const int64_t last_row = sketch.View("slice", x, "ranges { axis: 0 begin: -1 }");
  Use(sketch, last_row);
  EXPECT_EQ(Planned(sketch).value(last_row).alignment_bytes, 8);  // Rows are 24 bytes apart.
}

TEST(LayoutsTest, ABroadcastRepeatsWithStrideZero) {
  Sketch sketch;
  const int64_t repeated = sketch.View("broadcast", sketch.Input({3, 1}), "dims: [2, 3, 4]");
  Use(sketch, repeated);
  EXPECT_THAT(Planned(sketch).value(repeated).strides, ElementsAre(0, 1, 0));
}

TEST(LayoutsTest, AReshapeThatFitsOnlyAtTheMaximumIsCopied) {
  Sketch sketch;
  const int64_t x = sketch.Input({4, 8}, R"(dim_names: ["", "n"] strides: [8, 1])");
  Use(sketch, sketch.View("reshape", x, "dims: [-1]"));
  EXPECT_THAT(Planned(sketch, /*fuse=*/false).Notes(), ElementsAre(HasSubstr("no strides")));
}

TEST(LayoutsTest, SaysWhyItCopies) {
  const auto notes_for_output = [](std::string_view fields) {
    Sketch sketch;
    Use(sketch, sketch.Set(sketch.View("transpose", sketch.Input({2, 3}), kSwap), fields));
    return Planned(sketch, /*fuse=*/false).Notes();
  };
  EXPECT_THAT(notes_for_output("is_virtual: false"),
              ElementsAre("copied: the output is bound to memory of its own"));
  EXPECT_THAT(notes_for_output("data_type: DATA_TYPE_FLOAT16"),
              ElementsAre("copied: the input is float32 and the output float16"));
  EXPECT_THAT(notes_for_output("dims: [3, 2] strides: [4, 1]"),
              ElementsAre("copied: the output declares other strides"));
  EXPECT_THAT(notes_for_output("dims: [3, 2] strides: [1, 3]"), IsEmpty());
}

TEST(LayoutsTest, AProducerWritesStraightIntoTheOutputThatReshapesIt) {
  Sketch sketch;
  const int64_t negated = sketch.Pointwise("NEG", {sketch.Input({64, 6}, kNamedRows)});
  const int64_t split = sketch.View("reshape", negated, "dims: [0, 2, 3]");
  const int64_t flat = sketch.Output(sketch.View("reshape", split, "dims: [-1]"));
  const Planned planned(sketch);

  EXPECT_THAT(planned.Ops(), ElementsAre("pointwise", "view", "view"));
  EXPECT_EQ(planned.program.values.tensor(planned.id(negated)), planned.id(flat));
  EXPECT_EQ(planned.value(split).alignment_bytes, 16);  // The output's, not the workspace's.
}

TEST(LayoutsTest, OnlyOneOutputCanHoldAProducersResult) {
  Sketch sketch;
  const int64_t negated = sketch.Pointwise("NEG", {sketch.Input({4, 6})});
  sketch.Output(sketch.View("reshape", negated, "dims: [24]"));
  sketch.Output(sketch.View("reshape", negated, "dims: [2, 12]"));
  EXPECT_THAT(Planned(sketch).Ops(), ElementsAre("pointwise", "view", "pointwise"));
}

TEST(LayoutsTest, AnOutputCannotHoldAResultThatItShowsAPartOf) {
  Sketch sketch;
  const int64_t negated = sketch.Pointwise("NEG", {sketch.Input({4, 6})});
  sketch.Output(sketch.View("slice", negated, "ranges { axis: 0 end: 2 }"));
  EXPECT_THAT(Planned(sketch).Ops(), ElementsAre("pointwise", "pointwise"));
}

TEST(LayoutsTest, ASliceInsideAByteGoesThroughAWiderType) {
  const auto notes_for_begin = [](int begin) {
    Sketch sketch;
    const int64_t x = sketch.Input({8}, "data_type: DATA_TYPE_INT4");
    const int64_t tail = sketch.View("slice", x, absl::StrCat("ranges { begin: ", begin, " }"));
    Use(sketch, sketch.Set(tail, "data_type: DATA_TYPE_INT4"));
    return Planned(sketch, /*fuse=*/false).Notes();
  };
  EXPECT_THAT(notes_for_begin(2), IsEmpty());
  EXPECT_THAT(notes_for_begin(3), Contains("copied: the slice does not start on a byte"));
}

TEST(LayoutsTest, RaggedOffsetsKeepCountingRowsOfAView) {
  Sketch sketch;
  const int64_t offsets = sketch.Input({3}, "data_type: DATA_TYPE_INT32");
  const int64_t q = sketch.View("slice", sketch.Input({10, 6, 8}), "ranges { axis: 1 end: 2 }");
  Use(sketch,
      sketch.Set(q, absl::StrCat("ragged_offset_multiplier: 16 ragged_offset_uid: ", offsets)));
  const Planned planned(sketch);
  EXPECT_EQ(planned.value(q).ragged, (Ragged{.offsets = planned.id(offsets), .multiplier = 48}));
}

class CacheViewTest : public testing::Test {
 protected:
  Sketch sketch_;
  const int64_t cache_ = sketch_.Input({1, 8, 2, 4});
  const int64_t old_row_ = sketch_.View("slice", cache_, "ranges { axis: 1 end: 1 }");
};

TEST_F(CacheViewTest, AViewThatIsDoneBeforeTheUpdateIsNotCopied) {
  const int64_t updated = sketch_.Append(cache_, sketch_.Pointwise("NEG", {old_row_}));
  const Planned planned(sketch_);
  EXPECT_TRUE(planned.ShareStorage(old_row_, cache_));
  EXPECT_TRUE(planned.ShareStorage(updated, cache_));
}

TEST_F(CacheViewTest, AViewsReadersGoFirstWhereTheyCan) {
  Use(sketch_, sketch_.Append(cache_, sketch_.Input({1, 1, 2, 4})));
  Use(sketch_, old_row_);
  EXPECT_TRUE(Planned(sketch_).ShareStorage(old_row_, cache_));
}

TEST_F(CacheViewTest, AViewThatOutlivesTheUpdateIsCopiedBeforeIt) {
  const int64_t updated = sketch_.Append(cache_, sketch_.Input({1, 1, 2, 4}));
  sketch_.Output(sketch_.Pointwise("SUB", {updated, old_row_}));
  const Planned planned(sketch_);
  EXPECT_THAT(planned.Ops(), ElementsAre("pointwise", "cache_append", "pointwise"));
  EXPECT_THAT(planned.Notes(), ElementsAre(HasSubstr("updated before the output's last use")));
}

TEST_F(CacheViewTest, AViewThatTheUpdateItselfReadsIsCopied) {
  sketch_.Append(cache_, old_row_);
  EXPECT_FALSE(Planned(sketch_).ShareStorage(old_row_, cache_));
}

}  // namespace
}  // namespace kernelwire
