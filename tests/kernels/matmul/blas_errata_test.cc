#include <cstddef>
#include <cstdint>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cuda/matmul/cublaslt/errata.h"

namespace kernelwire::cuda {
namespace {

using testing::HasSubstr;
using testing::Optional;

constexpr BlasErrata kHopper = {.version = 130100, .compute_capability = 90};
constexpr BlasAlgorithm kTma = {.id = 66};

BlasProblem Product(int64_t m, int64_t n, int64_t k, int64_t batch = 1) {
  const auto matrix = [](int64_t rows, int64_t columns) {
    return BlasMatrix{.type = DataType::kFloat16,
                      .column_major = true,
                      .leading = rows,
                      .batch_stride = rows * columns};
  };
  return {.batch = batch,
          .m = m,
          .n = n,
          .k = k,
          .a = matrix(m, k),
          .b = matrix(k, n),
          .c = matrix(m, n)};
}

TEST(BlasErrataTest, SplitsThatLeaveARemainderAfterWholeStagesAreAvoided) {
  const BlasProblem problem = Product(64, 64, 11528);
  EXPECT_THAT(kHopper.Against(problem, {.id = 66, .k_splits = 9}), Optional(HasSubstr("6580689")));
  EXPECT_FALSE(kHopper.Against(problem, {.id = 66, .k_splits = 8}));
  EXPECT_FALSE(kHopper.Against(problem, {.id = 66, .k_splits = 7}));
  EXPECT_FALSE(kHopper.Against(problem, {.id = 21, .k_splits = 9}));
  const BlasErrata fixed = {.version = 130800, .compute_capability = 90};
  EXPECT_FALSE(fixed.Against(problem, {.id = 66, .k_splits = 9}));
}

TEST(BlasErrataTest, TheLimitOnStridesCountsBytes) {
  BlasProblem problem = Product(64, 3, 64);
  problem.b.leading = (1 << 30) - 64;
  EXPECT_FALSE(kHopper.Against(problem, kTma));
  problem.b.leading = 1 << 30;
  EXPECT_THAT(kHopper.Against(problem, kTma), Optional(HasSubstr("CUB-9572")));
}

TEST(BlasErrataTest, BlackwellAvoidsTensorMemoryUntilStreamsCanShareIt) {
  const BlasProblem problem = Product(64, 64, 64);
  const auto on_b200 = [&](int version) {
    return BlasErrata{.version = version, .compute_capability = 100}.Against(problem, kTma);
  };
  EXPECT_THAT(on_b200(130201), Optional(HasSubstr("5807900")));
  EXPECT_FALSE(on_b200(130300));
}

TEST(BlasErrataTest, Sm120TakesNoBatchThatSharesASmallInput) {
  const BlasErrata errata = {.version = 130400, .compute_capability = 120};
  BlasProblem problem = Product(64, 64, 64, 8);
  EXPECT_FALSE(errata.Against(problem));
  problem.a.batch_stride = 0;
  EXPECT_THAT(errata.Against(problem), Optional(HasSubstr("6040940")));
  EXPECT_FALSE(kHopper.Against(problem));
  problem.a.batch_stride = 64;  // Heads, side by side in each line.
  problem.a.leading = 512;
  EXPECT_FALSE(errata.Against(problem));
}

TEST(BlasProblemTest, HalvesCoverTheBatchAndThenTheLongerSide) {
  static std::byte base;
  const auto offset = [](const void* data) {
    return reinterpret_cast<intptr_t>(data) - reinterpret_cast<intptr_t>(&base);
  };
  const auto second_half = [](BlasProblem problem) {
    problem.bias = problem.a.data = problem.b.data = problem.c.data = &base;
    return Halves(problem).value_or(std::array<BlasProblem, 2>{})[1];
  };
  const BlasProblem batch = second_half(Product(3, 5, 7, 6));
  EXPECT_EQ(batch.batch, 2);
  EXPECT_EQ(offset(batch.b.data), 4 * 7 * 5 * 2);

  const BlasProblem rows = second_half(Product(70'000, 5, 7));
  EXPECT_EQ(rows.m, 70'000 - 65'536);
  for (const void* data : {static_cast<const void*>(rows.a.data), rows.bias}) {
    EXPECT_EQ(offset(data), 65'536 * 2);
  }
  const BlasProblem columns = second_half(Product(3, 70'000, 7));
  EXPECT_EQ(offset(columns.c.data), 65'536 * 3 * 2);
  EXPECT_EQ(offset(columns.bias), 0);
  EXPECT_FALSE(Halves(Product(65'536, 65'536, 7)));
}

}  // namespace
}  // namespace kernelwire::cuda
