// Runs the calls for a scaled product on the CPU, with cuBLASLt's manual standing in for it.

#include "kernels/cuda/matmul/cublaslt/scaled_fp8.h"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <random>
#include <tuple>
#include <vector>

#include "gtest/gtest.h"

namespace kernelwire::cuda {
namespace {

using enum BlasScaling;

constexpr int64_t kK = 384;  // Three blocks, so that a table of squares has padding.
constexpr int64_t kN = 256;

void Rearrange(const Rearrangement& work) {
  for (int64_t item = 0; item < work.items(); ++item) work(item);
}

float ScaleByTheManual(const BlasMatrix& input, BlasScaling scaling, int64_t lines, int64_t line,
                       int64_t block) {
  const auto* table = static_cast<const float*>(input.scale);
  if (scaling == kLines) return table[line];
  return scaling == kRuns ? table[block * lines + line] : table[line / 128 * 4 + block];
}

// Only the first element of each block counts, and bytes stand for themselves.
void MultiplyByTheManual(const BlasProblem& problem, BlasScalings scalings) {
  ASSERT_TRUE(scalings.a == kLines || problem.m % 8 == 0);
  const auto* a = static_cast<const uint8_t*>(problem.a.data);
  const auto* b = static_cast<const uint8_t*>(problem.b.data);
  for (int64_t i = 0; i < problem.m; ++i) {
    for (int64_t j = 0; j < problem.n; ++j) {
      float sum = 0;
      for (int64_t k = 0; k < problem.k; k += 128) {
        sum += static_cast<float>(a[i * problem.a.leading + k] * b[j * problem.b.leading + k]) *
               ScaleByTheManual(problem.a, scalings.a, problem.m, i, k / 128) *
               ScaleByTheManual(problem.b, scalings.b, problem.n, j, k / 128);
      }
      static_cast<float*>(problem.c.data)[i * problem.c.leading + j] = sum;
    }
  }
}

// Powers of two.
struct Scales {
  Scales(int64_t rows, int64_t columns, bool transposed, std::mt19937& random)
      : numbers(rows * columns),
        tensor({.data = numbers.data(),
                .type = DataType::kFloat32,
                .rank = 2,
                .dims = {rows, columns},
                .strides = {transposed ? 1 : columns, transposed ? rows : 1}}) {
    for (float& number : numbers) number = std::ldexp(1.0F, static_cast<int>(random() % 6));
  }

  // For an element of a matrix of `rows` x `columns`.
  float At(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
    return numbers[row * tensor.dim(0) / rows * tensor.stride(0) +
                   column * tensor.dim(1) / columns * tensor.stride(1)];
  }

  std::vector<float> numbers;
  TensorRef tensor;
};

class ScaledFp8Test : public testing::TestWithParam<std::tuple<BlasScaling, int64_t, bool>> {};

TEST_P(ScaledFp8Test, TheCallsGiveTheProductAndLeaveTheGapsInC) {
  const auto [b_scaling, m, transposed] = GetParam();
  const int64_t blocks = b_scaling == kLines ? 1 : kK / 128;
  constexpr int64_t kALeading = kK + 16;
  constexpr int64_t kCLeading = kN + 4;
  std::mt19937 random(m);
  std::vector<uint8_t> a(m * kALeading);
  std::vector<uint8_t> b(kN * kK);
  for (auto* input : {&a, &b}) {
    for (uint8_t& number : *input) number = random() % 8;
  }
  const Scales a_scale(m, blocks, transposed, random);
  const Scales b_scale(blocks, b_scaling == kSquares ? kN / 128 : kN, transposed, random);
  std::vector<float> c((m + 1) * kCLeading, -1);
  std::vector<float> expected = c;
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < kN; ++j) {
      float& sum = expected[i * kCLeading + j] = 0;
      for (int64_t k = 0; k < kK; k += 128) {
        sum += static_cast<float>(a[i * kALeading + k] * b[j * kK + k]) * a_scale.At(i, m, k, kK) *
               b_scale.At(k, kK, j, kN);
      }
    }
  }

  std::vector<float> a_table(blocks * (m + 7));
  std::vector<float> b_table(blocks * kN);
  std::vector<std::byte> padded_a(kMaxPaddedRows * kK);
  std::vector<std::byte> padded_c(kMaxPaddedRows * kN * sizeof(float));
  const ScaledFp8Product product = {
      .problem = {.m = m,
                  .n = kN,
                  .k = kK,
                  .a = {.data = a.data(), .leading = kALeading},
                  .b = {.data = b.data(), .column_major = true, .leading = kK},
                  .c = {.data = c.data(), .type = DataType::kFloat32, .leading = kCLeading}},
      .scalings = {.a = b_scaling == kLines ? kLines : kRuns, .b = b_scaling},
      .a_scale = a_scale.tensor,
      .b_scale = b_scale.tensor,
      .a_table = a_table.data(),
      .b_table = b_table.data(),
      .padded_a = padded_a.data(),
      .padded_c = padded_c.data()};
  for (const ScaledFp8Call& call : CallsFor(product)) {
    Rearrange(call.before);
    MultiplyByTheManual(call.problem, product.scalings);
    Rearrange(call.after);
    EXPECT_TRUE(b_scaling != kLines || call.before.items() + call.after.items() == 0);
  }
  EXPECT_EQ(c, expected);
}

INSTANTIATE_TEST_SUITE_P(Layouts, ScaledFp8Test,
                         testing::Combine(testing::Values(kLines, kRuns, kSquares),
                                          testing::Values(1, 12, 64, 511, 517), testing::Bool()));

}  // namespace
}  // namespace kernelwire::cuda
