#include "server/plan/cost.h"

#include <cstdint>
#include <string_view>

#include "gtest/gtest.h"
#include "tests/support/sketch.h"

namespace kernelwire {
namespace {

Seconds LongestProduct(int64_t m, int64_t k, int64_t n, std::string_view fields) {
  Sketch sketch;
  const int64_t a = sketch.Input({m, k}, fields);
  sketch.Output(sketch.Matmul(a, sketch.Input({k, n}, fields)));
  const Graph graph = sketch.Build();
  return CostModel(graph).At(graph.symbol_maxima()).LongestTimeOn(DeviceKind::kCuda);
}

TEST(CostTest, TheLongestTimeCoversASumThatOneThreadAddsUp) {
  constexpr int64_t kTerms = int64_t{1} << 33;
  EXPECT_GT(LongestProduct(1, kTerms, 1, "data_type: DATA_TYPE_INT8"), Seconds(kTerms * 50e-9));
}

TEST(CostTest, TheLongestTimeCoversProductsWithoutTensorCores) {
  constexpr int64_t kSize = 1 << 15;
  const Seconds at_100_gflops(2.0 * kSize * kSize * kSize / 1e11);
  EXPECT_GT(LongestProduct(kSize, kSize, kSize, "data_type: DATA_TYPE_FLOAT64"), at_100_gflops);
  EXPECT_LT(LongestProduct(kSize, kSize, kSize, "data_type: DATA_TYPE_FLOAT16"), at_100_gflops);
}

}  // namespace
}  // namespace kernelwire
