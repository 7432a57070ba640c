#include "graph/ir/dim.h"

#include <array>
#include <random>
#include <string>

#include "gmock/gmock.h"
#include "graph/ir/dim_parser.h"
#include "gtest/gtest.h"

namespace kernelwire {
namespace {

using testing::HasSubstr;
using testing::Optional;

class DimTest : public testing::Test {
 protected:
  std::string Parsed(std::string_view text) const {
    const absl::StatusOr<Dim> dim = ParseDim(text, [](std::string_view name) {
      return name == "a" || name == "b" ? std::optional(name[0] - 'a') : std::nullopt;
    });
    return dim.ok() ? dim->ToString(names_) : std::string(dim.status().message());
  }

  const std::array<std::string, 2> names_ = {"a", "b"};
  const Dim a_ = Dim::Symbol(0);
  const Dim b_ = Dim::Symbol(1);
};

TEST_F(DimTest, EqualPolynomialsCompareEqual) {
  EXPECT_EQ((a_ + 1) * (a_ - 1), a_ * a_ - 1);
  EXPECT_EQ(a_ * b_, b_ * a_);
  EXPECT_THAT((a_ + 3 - a_).constant(), Optional(3));
  EXPECT_NE(a_, b_);
  EXPECT_EQ(a_.constant(), std::nullopt);
}

TEST_F(DimTest, ArithmeticAgreesWithIntegers) {
  std::mt19937 random(1);
  const auto small = [&] { return static_cast<int64_t>(random() % 9) - 4; };
  const auto draw = [&] { return small() * a_ * b_ + small() * a_ + small() * b_ + small(); };
  for (int round = 0; round < 200; ++round) {
    const Dim x = draw();
    const Dim y = draw();
    const std::array<int64_t, 2> sizes = {small() + 4, small() + 4};
    EXPECT_EQ((x * y - x).Evaluate(sizes), x.Evaluate(sizes) * (y.Evaluate(sizes) - 1));
    EXPECT_GE(x.UpperBound(std::array<int64_t, 2>{8, 8}), x.Evaluate(sizes));
    EXPECT_EQ((x * y).DividedBy(y), y == 0 ? std::nullopt : std::optional(x));
  }
}

TEST_F(DimTest, DividesOnlyWhenExact) {
  EXPECT_EQ((4 * a_ + 2).DividedBy(4), std::nullopt);
  EXPECT_EQ(a_.DividedBy(b_), std::nullopt);
  EXPECT_EQ((a_ * a_ + 1).DividedBy(a_ + 1), std::nullopt);
  EXPECT_EQ(Dim(INT64_MIN).DividedBy(-1), std::nullopt);
  EXPECT_TRUE((8 * a_ + 16).IsMultipleOf(8));
  EXPECT_FALSE((8 * a_ + 4).IsMultipleOf(8));
  EXPECT_FALSE(a_.IsMultipleOf(0));
  EXPECT_EQ((4 * a_ + 1).CeilDividedBy(4), a_ + 1);
  EXPECT_EQ((4 * a_ - 1).CeilDividedBy(4), a_);
  EXPECT_EQ(a_.CeilDividedBy(4), std::nullopt);
}

TEST_F(DimTest, OverflowIsInvalidAndStaysSo) {
  const Dim overflowed = a_ * INT64_MAX * 2;
  EXPECT_FALSE(overflowed.valid());
  EXPECT_FALSE((overflowed * 0).valid());
  EXPECT_FALSE((1 + overflowed).valid());
  EXPECT_FALSE((Dim(INT64_MAX) + 1).valid());
  EXPECT_EQ(overflowed.constant(), std::nullopt);
  EXPECT_EQ((a_ * b_).UpperBound(std::array<int64_t, 2>{1LL << 40, 1LL << 40}), INT64_MAX);
}

TEST_F(DimTest, SolvesForANameThatItIsLinearIn) {
  const std::array<int64_t, 2> sizes = {-1, 3};
  EXPECT_THAT((a_ * b_ + b_).SolveFor(0, 15, sizes), Optional(4));
  EXPECT_EQ((a_ * b_).SolveFor(0, 16, sizes), std::nullopt);
  EXPECT_EQ((a_ * a_).SolveFor(0, 16, sizes), std::nullopt);
}

TEST_F(DimTest, ContiguousStridesAreRowMajor) {
  EXPECT_EQ(ToString(ContiguousStrides(Dims{a_, b_, 8}), names_), "[8*b, 8, 1]");
  EXPECT_EQ(Volume(Dims{a_, b_, 8}), 8 * a_ * b_);
}

TEST_F(DimTest, ParsesWhatItPrints) {
  for (const std::string_view text : {"a", "0", "a+1", "a-1", "-a+b", "a*b+1", "2*a-3*a*b*b-4"}) {
    EXPECT_EQ(Parsed(text), text);
  }
  EXPECT_EQ(Parsed(" b * (a + 2) "), "2*b+a*b");
}

TEST_F(DimTest, ParserGivesTheCause) {
  EXPECT_THAT(Parsed("a+"), HasSubstr("expected a name or an integer"));
  EXPECT_THAT(Parsed("a/2"), HasSubstr("expected +, - or * at \"/2\""));
  EXPECT_THAT(Parsed("(a"), HasSubstr("not closed"));
  EXPECT_THAT(Parsed("2a"), HasSubstr("neither a name nor"));
  EXPECT_THAT(Parsed("c"), HasSubstr("\"c\""));
  EXPECT_THAT(Parsed("9223372036854775807*2"), HasSubstr("overflows"));
}

TEST_F(DimTest, ParserBoundsLengthTermsAndDegree) {
  EXPECT_THAT(Parsed(std::string(100'000, '(')), HasSubstr("at most 256 characters"));
  std::string power = "a";
  std::string product = "1";
  for (int i = 0; i < 16; ++i) power += "*a";
  for (int i = 0; i < 12; ++i) product += "*(a+b+1)";
  EXPECT_THAT(Parsed(power), HasSubstr("too many terms or factors"));
  EXPECT_THAT(Parsed(product), HasSubstr("too many terms or factors"));
}

}  // namespace
}  // namespace kernelwire
