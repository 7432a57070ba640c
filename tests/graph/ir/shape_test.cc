#include "graph/ir/shape.h"

#include <sstream>
#include <unordered_set>
#include <vector>

#include "absl/status/status_matchers.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/status_is.h"

namespace kernelwire {
namespace {

using absl_testing::IsOkAndHolds;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

TEST(Shape, IsBuiltFromAListOrAVector) {
  const std::vector<int64_t> dims = {2, 3, 4};
  EXPECT_EQ(Shape(dims), Shape({2, 3, 4}));
  EXPECT_NE(Shape(dims), Shape({2, 3}));
}

TEST(Shape, HasRankZeroToNine) {
  for (int rank = 0; rank <= 9; ++rank) {
    EXPECT_EQ(Shape::Create(std::vector<int64_t>(rank, 2))->rank(), rank);
  }
  EXPECT_THAT(Shape::Create(std::vector<int64_t>(10, 2)), StatusIs(kInvalid, HasSubstr("10")));
}

TEST(Shape, IsStoredInline) { EXPECT_TRUE(std::is_trivially_copyable_v<Shape>); }

TEST(Shape, IsIndexableAndMutable) {
  Shape shape = {2, 3, 4};
  shape[1] = shape[2] + 1;
  EXPECT_THAT(shape, ElementsAre(2, 5, 4));
}

TEST(Shape, DefaultsToOneZero) {
  EXPECT_THAT(Shape(), ElementsAre(0));
  EXPECT_THAT(Shape().Product(), IsOkAndHolds(0));
}

TEST(Shape, EmptyHasRankZeroAndProductOne) {
  EXPECT_EQ(Shape::Empty().rank(), 0);
  EXPECT_THAT(Shape::Empty().Product(), IsOkAndHolds(1));
  EXPECT_THAT(Shape::Empty().Reshape({1}), IsOkAndHolds(Shape({1})));
  EXPECT_THAT(Shape::Empty().Reshape({-1}), IsOkAndHolds(Shape({1})));
}

TEST(Shape, SlicesWithinItsRank) {
  const Shape shape = {1, 2, 3, 4, 5, 6};
  EXPECT_THAT(shape.Slice(2, 5), IsOkAndHolds(Shape({3, 4, 5})));
  EXPECT_THAT(shape.Slice(1, 1), IsOkAndHolds(Shape::Empty()));
  EXPECT_THAT(shape.Slice(0, 6), IsOkAndHolds(shape));
  EXPECT_THAT(shape.Slice(-1, 2), StatusIs(kInvalid));
  EXPECT_THAT(shape.Slice(2, 7), StatusIs(kInvalid));
  EXPECT_THAT(shape.Slice(3, 2), StatusIs(kInvalid));
}

TEST(Shape, ReshapeCopiesZerosAndInfersOneSize) {
  const Shape shape = {2, 3, 4};
  EXPECT_THAT(shape.Reshape({0, -1}), IsOkAndHolds(Shape({2, 12})));
  EXPECT_THAT(shape.Reshape({4, 0, 2}), IsOkAndHolds(Shape({4, 3, 2})));
}

TEST(Shape, ReshapeRefusesWhatDoesNotFit) {
  for (const Shape& target : {Shape{5, 5}, Shape{5, -1}, Shape{-1, -1}, Shape{-2, -12},
                              Shape{2, 3, 4, 0}, Shape{INT64_MAX, 2, -1}}) {
    EXPECT_THAT(Shape({2, 3, 4}).Reshape(target), StatusIs(kInvalid)) << target;
  }
  EXPECT_THAT(Shape({0, 4}).Reshape({0, -1}), StatusIs(kInvalid));
}

TEST(Shape, Prints) {
  std::ostringstream stream;
  stream << Shape({2, 3, 4}) << "|" << Shape::Empty() << "|";
  EXPECT_EQ(stream.str(), "2, 3, 4||");
}

TEST(Shape, ProductIsCheckedForOverflow) {
  EXPECT_THAT(Shape({1LL << 31, 1LL << 31}).Product(), IsOkAndHolds(1LL << 62));
  EXPECT_THAT(Shape({1LL << 32, 1LL << 31}).Product(), StatusIs(kInvalid, HasSubstr("overflows")));
}

TEST(Shape, HashesAsPaddleDoes) {
  EXPECT_EQ(std::hash<Shape>()({2, 3, 4}), 0xa16fb2b2967U);
  EXPECT_EQ((std::unordered_set<Shape>{{2, 3}, {3, 2}, {2, 3}}).size(), 2U);
}

}  // namespace
}  // namespace kernelwire
