#include "client/cpp/builder/operation.h"

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/status/status_matchers.h"
#include "client/cpp/builder/ops.h"
#include "gmock/gmock.h"
#include "google/protobuf/text_format.h"
#include "gtest/gtest.h"
#include "tests/client/cpp/faults.h"

namespace kernelwire::client {
namespace {

using ::absl_testing::IsOk;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

template <typename Target, typename Attribute, typename Value>
concept CanSet =
    requires(Target target, Attribute attribute, Value value) { target.Set(attribute, value); };
template <typename Target, typename Attribute>
concept CanGet = requires(Target target, Attribute attribute) { target.Get(attribute); };
template <typename Target>
concept CanSetComputeType = requires(Target target) { target.SetComputeDataType({}); };
template <typename Target>
concept CanListTensors = requires(Target target) { target.tensors(); };
template <typename Target>
concept CanMakeNode = requires(Target target) { target.ToNode(); };

using MatmulBuilder = OperationBuilder<Matmul>;
using OperandA = decltype(Matmul::kA);

// Nothing is set after finalizing.
static_assert(CanSet<MatmulBuilder, OperandA, TensorDescriptor> &&
              CanSetComputeType<MatmulBuilder>);
static_assert(!CanSet<Operation<Matmul>, OperandA, TensorDescriptor>);
static_assert(!CanSetComputeType<Operation<Matmul>>);

// No result is read before, and only Finalize makes an operation.
static_assert(CanGet<Operation<Matmul>, OperandA> && !CanGet<MatmulBuilder, OperandA>);
static_assert(CanListTensors<Operation<Matmul>> && !CanListTensors<MatmulBuilder>);
static_assert(CanMakeNode<Operation<Matmul>> && !CanMakeNode<MatmulBuilder>);
static_assert(!std::is_default_constructible_v<Operation<Matmul>>);
static_assert(!std::is_constructible_v<Operation<Matmul>, internal::UntypedOperation>);

// No null is passed.
static_assert(!CanSet<MatmulBuilder, OperandA, std::nullptr_t>);
static_assert(!CanSet<MatmulBuilder, OperandA, TensorDescriptor*>);
static_assert(!CanSet<MatmulBuilder, decltype(Matmul::kAScale), std::nullopt_t>);
static_assert(!CanSet<OperationBuilder<Iota>, decltype(Iota::kSizeName), std::nullptr_t>);
static_assert(!CanSet<OperationBuilder<Iota>, decltype(Iota::kSizeName), const char*>);

// Nor the wrong kind of value, nor another op's attribute.
template <typename Attribute, typename Value>
constexpr bool kAttentionTakes = CanSet<OperationBuilder<Attention>, Attribute, Value>;
static_assert(!CanSet<MatmulBuilder, OperandA, int64_t> &&
              !CanSet<MatmulBuilder, OperandA, DataType>);
static_assert(!CanSet<MatmulBuilder, decltype(Attention::kQ), TensorDescriptor>);
static_assert(!CanGet<Operation<Matmul>, decltype(Attention::kQ)>);
static_assert(kAttentionTakes<decltype(Attention::kCausal), bool>);
static_assert(!kAttentionTakes<decltype(Attention::kCausal), int>);
static_assert(kAttentionTakes<decltype(Attention::kWindowLeft), int>);
static_assert(!kAttentionTakes<decltype(Attention::kWindowLeft), double>);
static_assert(!kAttentionTakes<decltype(Attention::kWindowLeft), TensorDescriptor>);
static_assert(!kAttentionTakes<decltype(Attention::kScale), bool>);
static_assert(!kAttentionTakes<decltype(Attention::kAlignment), v1::AttentionBackend>);
static_assert(!CanSet<OperationBuilder<Softmax>, decltype(Softmax::kAxis), int64_t>);

TensorDescriptor Tensor(int64_t uid, const char* name, const std::vector<int64_t>& dims) {
  return TensorDescriptor().SetUid(uid).SetName(name).SetDataType(DataType::kFloat16).SetDims(dims);
}

template <typename Proto>
void ExpectProto(const Proto& actual, const std::string& expected_text) {
  Proto expected;
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(expected_text, &expected));
  EXPECT_EQ(actual.SerializeAsString(), expected.SerializeAsString()) << actual.DebugString();
}

class MatmulOperationTest : public testing::Test {
 protected:
  MatmulBuilder Complete() const {
    // Not in the order in which the operation lists them.
    return MatmulBuilder()
        .SetName("project")
        .Set(Matmul::kC, c_)
        .Set(Matmul::kA, a_)
        .Set(Matmul::kB, b_)
        .SetComputeDataType(DataType::kFloat32);
  }

  TensorDescriptor a_ = Tensor(30, "x", {4, 8});
  TensorDescriptor b_ = Tensor(10, "w", {8, 16}).SetStrides({1, 8});
  TensorDescriptor c_ = Tensor(20, "y", {4, 16}).SetVirtual();
};

TEST_F(MatmulOperationTest, TellsItsKind) {
  EXPECT_EQ(Complete().Finalize().value().kind(), v1::Node::kMatmul);
}

TEST_F(MatmulOperationTest, GivesEachAttributeBack) {
  const Operation<Matmul> matmul = Complete().Finalize().value();
  EXPECT_EQ(matmul.name(), "project");
  EXPECT_EQ(matmul.Get(Matmul::kA), a_);
  EXPECT_EQ(matmul.Get(Matmul::kB), b_);
  EXPECT_EQ(matmul.Get(Matmul::kC), c_);
  EXPECT_EQ(matmul.Get(Matmul::kAScale), std::nullopt);
  EXPECT_EQ(matmul.compute_data_type(), DataType::kFloat32);
}

TEST_F(MatmulOperationTest, ListsItsTensorsAsABC) {
  EXPECT_EQ(Complete().Finalize().value().tensors(), (std::vector{a_, b_, c_}));
}

TEST_F(MatmulOperationTest, ConvertsToANodeWithUidsAndComputeType) {
  ExpectProto(Complete().Finalize().value().ToNode(),
              "name: 'project' compute_data_type: DATA_TYPE_FLOAT32 matmul { a: 30 b: 10 c: 20 }");
}

TEST_F(MatmulOperationTest, PrintsItsKindTensorsAndComputeType) {
  std::ostringstream stream;
  stream << Complete().Finalize().value();
  EXPECT_EQ(stream.str(), R"(matmul "project"
  a = "x" (uid 30): float16 [4, 8]
  b = "w" (uid 10): float16 [8, 16], strides [1, 8]
  c = "y" (uid 20): float16 [4, 16], virtual
  compute_data_type = float32)");
}

TEST_F(MatmulOperationTest, BuilderPrintsAtAnyTime) {
  MatmulBuilder builder;
  EXPECT_THAT(builder.ToString(), AllOf(StartsWith("matmul"), HasSubstr("a = unset")));
  builder.Set(Matmul::kA, a_);
  EXPECT_THAT(builder.ToString(), AllOf(HasSubstr("uid 30"), HasSubstr("b = unset")));
  EXPECT_EQ(Complete().ToString(), Complete().Finalize().value().ToString());
}

TEST_F(MatmulOperationTest, NamesEachMissingAttribute) {
  EXPECT_THAT(ReasonsAndFields(MatmulBuilder().Finalize().status()),
              ElementsAre("ATTRIBUTE_NOT_SET matmul.a", "ATTRIBUTE_NOT_SET matmul.b",
                          "ATTRIBUTE_NOT_SET matmul.c", "ATTRIBUTE_NOT_SET compute_data_type"));
  const absl::Status status = Complete().SetComputeDataType(DataType::kUnset).Finalize().status();
  EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
  EXPECT_EQ(status.message(), R"(matmul "project": compute_data_type is not set)");
}

TEST_F(MatmulOperationTest, RefusesIncompleteTensors) {
  a_.ClearUid();
  b_.SetDataType(DataType::kUnset);
  c_.SetDims({});
  EXPECT_THAT(ReasonsAndFields(Complete().Finalize().status()),
              ElementsAre("ATTRIBUTE_NOT_SET matmul.a", "ATTRIBUTE_NOT_SET matmul.b",
                          "ATTRIBUTE_NOT_SET matmul.c"));
}

TEST_F(MatmulOperationTest, RefusesInvalidTensors) {
  a_.SetAlignment(3);
  b_.SetDims({8, -1});
  EXPECT_THAT(ReasonsAndFields(Complete().Finalize().status()),
              ElementsAre("INVALID_VALUE matmul.a", "INVALID_VALUE matmul.b"));
}

TEST_F(MatmulOperationTest, RefusesInnerDimensionsThatDiffer) {
  b_.SetDims({7, 16});
  EXPECT_THAT(ReasonsAndFields(Complete().Finalize().status()),
              ElementsAre(StartsWith("SHAPE_MISMATCH")));
}

TEST_F(MatmulOperationTest, LeavesDerivedDimensionsToTheGraph) {
  a_.SetDimNames({"batch*seq", ""});
  c_.SetDimNames({"batch*seq", ""});
  EXPECT_THAT(Complete().Finalize().status(), IsOk());
}

TEST_F(MatmulOperationTest, CanBeFinalizedOnceItsFaultIsMended) {
  MatmulBuilder builder = Complete().Set(Matmul::kA, TensorDescriptor());
  EXPECT_FALSE(builder.Finalize().ok());
  EXPECT_THAT(builder.Set(Matmul::kA, a_).Finalize().status(), IsOk());
}

TEST_F(MatmulOperationTest, IsUntouchedByLaterChanges) {
  MatmulBuilder builder = Complete();
  const Operation<Matmul> matmul = builder.Finalize().value();
  builder.Set(Matmul::kA, b_);
  a_.SetName("renamed");
  EXPECT_EQ(matmul.Get(Matmul::kA).name(), "x");
}

TEST(OperationTest, HoldsNumbersFlagsAndEnums) {
  const TensorDescriptor q = Tensor(1, "q", {1, 4, 2, 8});
  const Operation<Attention> attention =
      OperationBuilder<Attention>()
          .Set(Attention::kQ, q)
          .Set(Attention::kK, q)
          .Set(Attention::kV, q)
          .Set(Attention::kO, Tensor(2, "o", {1, 4, 2, 8}))
          .Set(Attention::kScale, 0.5)
          .Set(Attention::kCausal, true)
          .Set(Attention::kWindowLeft, 0)
          .Set(Attention::kAlignment, v1::QUERY_ALIGNMENT_TOP_LEFT)
          .Set(Attention::kBackends, {v1::ATTENTION_BACKEND_MATH})
          .SetComputeDataType(DataType::kFloat32)
          .Finalize()
          .value();
  EXPECT_EQ(attention.kind(), v1::Node::kAttention);
  EXPECT_EQ(attention.Get(Attention::kScale), 0.5);
  EXPECT_EQ(attention.Get(Attention::kWindowLeft), 0);
  EXPECT_EQ(attention.Get(Attention::kWindowRight), std::nullopt);
  EXPECT_TRUE(attention.Get(Attention::kCausal));
  EXPECT_FALSE(attention.Get(Attention::kTraining));
  EXPECT_EQ(attention.Get(Attention::kBackends), std::vector{v1::ATTENTION_BACKEND_MATH});
  ExpectProto(attention.ToNode().attention(),
              "q: 1 k: 1 v: 1 o: 2 scale: 0.5 causal: true alignment: QUERY_ALIGNMENT_TOP_LEFT "
              "window_left: 0 backends: ATTENTION_BACKEND_MATH");
  EXPECT_THAT(attention.ToString(), HasSubstr("alignment = QUERY_ALIGNMENT_TOP_LEFT"));
}

TEST(OperationTest, HoldsTextAndMessages) {
  const auto iota = OperationBuilder<Iota>()
                        .Set(Iota::kSizeName, "seq")
                        .Set(Iota::kOutput, Tensor(1, "positions", {4}))
                        .SetComputeDataType(DataType::kInt32);
  EXPECT_EQ(iota.Finalize().value().ToNode().iota().size_name(), "seq");

  v1::Slice::Range range;
  range.set_end(2);
  const auto slice = OperationBuilder<Slice>()
                         .Set(Slice::kInput, Tensor(1, "whole", {4}))
                         .Set(Slice::kOutput, Tensor(2, "half", {2}))
                         .Set(Slice::kRanges, {range})
                         .SetComputeDataType(DataType::kFloat32);
  EXPECT_EQ(slice.Finalize().value().ToNode().slice().ranges(0).end(), 2);
  EXPECT_THAT(slice.ToString(), HasSubstr("ranges = { end: 2 }"));
}

TEST(OperationTest, FinalizesAnOpThatUpdatesItsInput) {
  const auto append =
      OperationBuilder<CacheAppend>()
          .Set(CacheAppend::kCache, Tensor(1, "cache", {1, 8, 2, 4}))
          .Set(CacheAppend::kValues, Tensor(2, "new", {1, 1, 2, 4}))
          .Set(CacheAppend::kPositions, Tensor(3, "at", {1}).SetDataType(DataType::kInt32))
          .Set(CacheAppend::kOutput, Tensor(4, "after", {1, 8, 2, 4}).SetVirtual())
          .SetComputeDataType(DataType::kFloat32);
  EXPECT_THAT(append.Finalize().status(), IsOk());
}

}  // namespace
}  // namespace kernelwire::client
