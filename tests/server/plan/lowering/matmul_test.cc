// How matmuls are planned for a GPU, which takes no GPU to test.

#include <array>
#include <cstdint>
#include <numeric>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/device/named_devices.h"
#include "server/plan/lowering/cuda/cublaslt/layout.h"
#include "server/plan/plan.h"
#include "tests/support/sketch.h"

namespace kernelwire::cuda {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

// Each step's kernel and notes, for a graph whose default type is bfloat16.
std::string PlanFor(Sketch& sketch, int compute_capability = 90) {
  sketch.proto().set_io_data_type(v1::DATA_TYPE_BFLOAT16);
  const Graph graph = sketch.Build();
  DeviceInfo gpu = H100();
  gpu.compute_capability = compute_capability;
  const auto variant = Plan::Compile(graph, gpu).value()->FindVariant(graph.symbol_maxima());
  std::string text;
  for (const Choice& choice : variant->choices()) {
    absl::StrAppend(&text, choice.kernel, ": ", absl::StrJoin(choice.notes, "; "), "\n");
  }
  return absl::StrCat(text, "workspace ", variant->workspace_bytes(), ".");
}

auto IsOneCallOfBlas() { return AllOf(HasSubstr("cublaslt: "), HasSubstr("workspace 0.")); }

std::string PlanProduct(const std::vector<int64_t>& a, std::string_view a_fields,
                        const std::vector<int64_t>& b, std::string_view b_fields,
                        std::string_view c_fields = "", int compute_capability = 90) {
  Sketch sketch;
  const int64_t x = sketch.Input(a, a_fields);
  sketch.Set(sketch.Output(sketch.Matmul(x, sketch.Input(b, b_fields))), c_fields);
  return PlanFor(sketch, compute_capability);
}

std::string PlanLayer(std::string_view activation, std::string_view fields = "") {
  Sketch sketch;
  const int64_t x = sketch.Input({8, 512, 4096}, R"(dim_names: ["batch", "seq", ""])");
  const int64_t product = sketch.Matmul(x, sketch.Input({4096, 96}, "strides: [1, 4096]"));
  const int64_t sum = sketch.Pointwise("ADD", {product, sketch.Input({96})});
  sketch.Output(sketch.Pointwise(activation, {sum}, fields));
  return PlanFor(sketch);
}

TEST(CudaMatmulTest, TransposesAndDivisibleBatchesAreNotCopied) {
  EXPECT_THAT(PlanProduct({33, 7}, "strides: [1, 33]", {7, 5}, "strides: [1, 9]"),
              IsOneCallOfBlas());
  EXPECT_THAT(PlanProduct({33, 7}, "", {7, 5}, "", "dims: [33, 5] strides: [1, 33]"),
              IsOneCallOfBlas());
  EXPECT_THAT(PlanProduct({4, 8, 3, 16}, "", {4, 2, 16, 5}, ""), IsOneCallOfBlas());
  EXPECT_THAT(PlanProduct({65536, 2, 3}, "", {65536, 3, 2}, ""), IsOneCallOfBlas());
}

TEST(CudaMatmulTest, WhatBlasCannotReadIsCopiedWithANote) {
  EXPECT_THAT(PlanProduct({4, 8}, "strides: [32, 2]", {8, 8}, ""),
              AllOf(HasSubstr("a is copied"), Not(HasSubstr("b is copied"))));
  EXPECT_THAT(PlanProduct({2, 1, 4, 8}, "", {1, 3, 8, 8}, ""), HasSubstr("is copied"));
}

TEST(CudaMatmulTest, RowsThatLie2GiBApartAreCopiedAndLongerSumsAreDeclined) {
  EXPECT_THAT(PlanProduct({3, 64}, "strides: [1073741760, 1]", {64, 64}, ""), IsOneCallOfBlas());
  EXPECT_THAT(PlanProduct({3, 64}, "strides: [1073741888, 1]", {64, 64}, ""),
              HasSubstr("a is copied"));
  constexpr int64_t kLong = int64_t{1} << 31;
  EXPECT_THAT(PlanProduct({1, kLong}, "", {kLong, 1}, ""),
              AllOf(HasSubstr("plain_matmul: "), HasSubstr("k below 2^31")));
}

TEST(CudaMatmulTest, BiasReluAndGeluRunInsideBlas) {
  EXPECT_THAT(PlanLayer("RELU"),
              AllOf(IsOneCallOfBlas(), HasSubstr("epilogue applies bias + ReLU")));
  EXPECT_THAT(PlanLayer("GELU_TANH"),
              AllOf(IsOneCallOfBlas(), HasSubstr("epilogue applies bias + GELU")));
}

// On sm_80, with four experts of 192 x 8.
std::string PlanExperts(std::string_view b_type, std::string_view b_strides = "[1536, 1, 192]",
                        int64_t scale_blocks = 0, std::string_view a_fields = "") {
  Sketch sketch;
  const int64_t a = sketch.Input({5, 1, 192}, a_fields);
  const int64_t b = sketch.Input(
      {4, 192, 8}, absl::StrCat("data_type: DATA_TYPE_", b_type, " strides: ", b_strides));
  const int64_t groups = sketch.Input({5, 2}, "data_type: DATA_TYPE_INT32");
  const std::string scale =
      scale_blocks == 0 ? "" : absl::StrCat("b_scale: ", sketch.Input({4, scale_blocks, 8}));
  sketch.Output(sketch.Node(
      absl::StrFormat("grouped_matmul {a: %d b: %d groups: %d %s c: $}", a, b, groups, scale)));
  return PlanFor(sketch, 80);
}

TEST(CudaMatmulTest, ExpertsThatAreContiguousAlongKGetTensorCores) {
  const auto is_fast = testing::StartsWith("grouped_matmul: ");
  EXPECT_THAT(PlanExperts("BFLOAT16"), is_fast);
  for (const std::string_view type : {"FP8_E4M3", "FP8_E5M2", "FP4_E2M1", "INT8", "INT4"}) {
    EXPECT_THAT(PlanExperts(type, "[1536, 1, 192]", 6), is_fast);
  }
  EXPECT_THAT(PlanExperts("INT4", "[1536, 1, 192]", 1, "alignment: 2"),
              AllOf(is_fast, HasSubstr("a is copied")));
}

TEST(CudaMatmulTest, OtherExpertsTakeThePlainKernelAndAreToldWhy) {
  const auto is_plain_since = [](const char* reason) {
    return AllOf(HasSubstr("plain_grouped_matmul: "), HasSubstr(reason));
  };
  EXPECT_THAT(PlanExperts("BFLOAT16", "[1536, 8, 1]"), is_plain_since("contiguous along K"));
  EXPECT_THAT(PlanExperts("INT4", "[1600, 1, 200]"), is_plain_since("multiples of 16 bytes"));
  EXPECT_THAT(PlanExperts("INT4", "[1536, 1, 192]", 12), is_plain_since("multiples of 32"));
  EXPECT_THAT(PlanExperts("FLOAT16"), is_plain_since("of a's type"));
}

TEST(CudaMatmulTest, ClampAndSwishTakeASecondPass) {
  EXPECT_THAT(PlanLayer("SWISH"), HasSubstr("reads float32 accumulators, applies bias + Swish"));
  EXPECT_THAT(PlanLayer("RELU", "relu_upper_clip: 6"), HasSubstr("applies bias + clamp"));
}

TEST(CudaMatmulTest, EightBitInputsAreReadInPlaceOrRepackedOrWidened) {
  const std::string e4m3 = "data_type: DATA_TYPE_FP8_E4M3";
  const std::string e5m2 = "data_type: DATA_TYPE_FP8_E5M2";
  const std::string int8 = "data_type: DATA_TYPE_INT8";
  const std::string along_k = " strides: [1, 64]";
  EXPECT_THAT(PlanProduct({5, 64}, e5m2, {64, 32}, e4m3 + along_k), IsOneCallOfBlas());
  EXPECT_THAT(PlanProduct({5, 64}, int8, {64, 32}, int8 + along_k, "data_type: DATA_TYPE_INT32"),
              IsOneCallOfBlas());
  EXPECT_THAT(PlanProduct({5, 64}, e4m3, {64, 32}, e4m3), HasSubstr("b is copied"));
  EXPECT_THAT(PlanProduct({5, 37}, e4m3, {37, 19}, e4m3),
              AllOf(HasSubstr("a is copied"), HasSubstr("b is copied"), HasSubstr("second pass")));
  EXPECT_THAT(PlanProduct({5, 64}, e5m2, {64, 32}, e5m2), HasSubstr("converted to bfloat16"));
  EXPECT_THAT(PlanProduct({5, 64}, e4m3, {64, 32}, e4m3, "", 80),
              HasSubstr("converted to bfloat16"));
}

TEST(CudaMatmulTest, QuantizedWeightsAreDequantizedOnlyForManyRows) {
  const auto plan = [](int64_t rows) {
    Sketch sketch;
    const int64_t x = sketch.Input({rows, 1, 256});
    const int64_t weights = sketch.Input({256, 64}, "data_type: DATA_TYPE_INT4");
    sketch.Output(sketch.Node(absl::StrFormat("matmul { a: %d b: %d b_scale: %d c: $ }", x, weights,
                                              sketch.Input({2, 64}))));
    return PlanFor(sketch);
  };
  EXPECT_THAT(plan(4), AllOf(HasSubstr("packed_matmul: "), HasSubstr("workspace 0.")));
  EXPECT_THAT(plan(65536), HasSubstr("b is dequantized to bfloat16"));
}

// Layouts ask a builder for nothing but the largest of a size.
class FixedSizes : public VariantBuilder {
 public:
  int64_t Largest(const Dim& dim) const override { return dim.Evaluate({}); }

  MOCK_METHOD(const DeviceInfo&, device, (), (const, override));
  MOCK_METHOD(bool, allow_tf32, (), (const, override));
  MOCK_METHOD(const Value&, value, (int64_t), (const, override));
  MOCK_METHOD(bool, IsReadOnly, (ValueId), (const, override));
  MOCK_METHOD(ValueId, Temporary, (DataType, Dims, Dims), (override));
  MOCK_METHOD(ValueId, View, (ValueId, Dims, Dims, const Dim&), (override));
  MOCK_METHOD(absl::Status, Lower, (const Operation&), (override));
  MOCK_METHOD(void, Note, (std::string), (override));
  MOCK_METHOD(void, AddStep, (std::unique_ptr<const Step>), (override));
};

// The offsets in a, b and c of every multiplication.
using Terms = std::multiset<std::array<int64_t, 3>>;

int64_t Number(const Dim& dim) { return dim.Evaluate({}); }

Value WithRandomStrides(const Dims& dims, std::mt19937& random) {
  std::vector<int> order(dims.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (random() % 3 == 0) std::swap(order[random() % order.size()], order[random() % order.size()]);
  Value value = {.dims = dims, .strides = dims};
  Dim stride = 1;
  for (const int axis : order) {
    value.strides[axis] = stride;
    stride = stride * dims[axis] + (random() % 8 == 0 ? 1 : 0);
  }
  return value;
}

Terms TermsByDefinition(const Value& a, const Value& b, const Value& c) {
  Terms terms;
  for (int64_t element = 0; element < Number(Volume(c.dims)); ++element) {
    std::array<int64_t, 3> first = {};
    int64_t rest = element;
    for (int axis = c.rank() - 1; axis >= 0; --axis) {
      const int64_t size = Number(c.dim(axis));
      const auto offset = [&](const Value& x) {
        return rest % size / (size / Number(x.dim(axis))) * Number(x.stride(axis));
      };
      if (axis != c.rank() - 1) first[0] += offset(a);
      if (axis != c.rank() - 2) first[1] += offset(b);
      first[2] += offset(c);
      rest /= size;
    }
    for (int64_t k = 0; k < Number(a.dim(-1)); ++k) {
      terms.insert(
          {first[0] + k * Number(a.stride(-1)), first[1] + k * Number(b.stride(-2)), first[2]});
    }
  }
  return terms;
}

Terms TermsOfBlas(const ProductLayout& layout, int64_t size_k, int64_t columns) {
  const int64_t rows = Number(layout.rows);
  EXPECT_GE(Number(layout.a.leading), layout.a.column_major ? rows : size_k);
  EXPECT_GE(Number(layout.b.leading), layout.b.column_major ? size_k : columns);
  EXPECT_GE(Number(layout.c.leading), layout.c.column_major ? rows : columns);
  Terms terms;
  for (int64_t term = 0; term < Number(layout.batch) * rows * columns * size_k; ++term) {
    const auto offset = [&](const MatrixLayout& matrix, int64_t row, int64_t column) {
      if (matrix.column_major) std::swap(row, column);
      return term / (rows * columns * size_k) * Number(matrix.batch_stride) +
             row * Number(matrix.leading) + column;
    };
    const int64_t i = term / size_k / columns % rows;
    const int64_t j = term / size_k % columns;
    const int64_t k = term % size_k;
    terms.insert({offset(layout.a, i, k), offset(layout.b, k, j), offset(layout.c, i, j)});
  }
  return terms;
}

TEST(CudaMatmulTest, ALayoutMultipliesTheElementsThatTheDefinitionDoes) {
  const FixedSizes builder;
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return static_cast<int64_t>(1 + random() % most); };
  int laid_out = 0;
  for (int trial = 0; trial < 1500; ++trial) {
    std::array<Dims, 3> dims;
    for (int axis = 0; axis < 2; ++axis) {
      const int64_t size = up_to(2);
      dims[2].emplace_back(size * up_to(2));
      const size_t stretched = random() % 2;
      dims[stretched].emplace_back(size);
      dims[1 - stretched].push_back(dims[2].back());
    }
    const int64_t m = up_to(3);
    const int64_t n = up_to(3);
    const int64_t k = up_to(3);
    dims[0].insert(dims[0].end(), {m, k});
    dims[1].insert(dims[1].end(), {k, n});
    dims[2].insert(dims[2].end(), {m, n});
    const Value a = WithRandomStrides(dims[0], random);
    const Value b = WithRandomStrides(dims[1], random);
    const Value c = WithRandomStrides(dims[2], random);
    if (const std::optional<ProductLayout> layout = ProductLayoutOf(a, b, c, builder)) {
      ASSERT_EQ(TermsOfBlas(*layout, k, n), TermsByDefinition(a, b, c)) << "trial " << trial;
      ++laid_out;
    }
  }
  EXPECT_GT(laid_out, 500);
}

}  // namespace
}  // namespace kernelwire::cuda
