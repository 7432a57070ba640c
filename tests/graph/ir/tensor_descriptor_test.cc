#include "graph/ir/tensor_descriptor.h"

#include "absl/status/status_matchers.h"
#include "gmock/gmock.h"
#include "graph/ir/shape.h"
#include "gtest/gtest.h"
#include "tests/support/fault_summary.h"
#include "tests/support/parse_graph.h"

namespace kernelwire {
namespace {

using absl_testing::IsOk;
using absl_testing::IsOkAndHolds;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Optional;

TensorDescriptor Matrix() {
  return TensorDescriptor().SetDataType(DataType::kFloat16).SetDims({4, 8});
}

std::string Faults(const TensorDescriptor& tensor) { return FaultSummary(tensor.Validate()); }

TEST(TensorDescriptor, StartsEmpty) {
  const TensorDescriptor tensor;
  EXPECT_FALSE(tensor.has_uid());
  EXPECT_EQ(tensor.uid(), 0);
  EXPECT_EQ(tensor.name(), "");
  EXPECT_EQ(tensor.data_type(), DataType::kUnset);
  EXPECT_THAT(tensor.dims(), IsEmpty());
  EXPECT_THAT(tensor.strides(), IsEmpty());
  EXPECT_THAT(tensor.Volume(), IsOkAndHolds(1));
  EXPECT_FALSE(tensor.is_virtual());
  EXPECT_EQ(tensor.alignment(), 16);
  EXPECT_FALSE(tensor.is_by_value());
  EXPECT_EQ(tensor.ragged_offset_uid(), std::nullopt);
}

TEST(TensorDescriptor, SettersChainAndSurviveTheWire) {
  TensorDescriptor tensor;
  tensor.SetUid(7).SetName("x").SetDataType(DataType::kInt8).SetDims(Shape{2, 3});
  tensor.SetDimNames({"n", ""}).SetStrides({1, 2}).SetVirtual().SetAlignment(64);
  EXPECT_EQ(tensor.ToString(),
            "\"x\" (uid 7): int8 [2, 3], names [n, ], strides [1, 2], virtual, alignment 64");
  EXPECT_THAT(tensor.Volume(), IsOkAndHolds(6));
  EXPECT_THAT(tensor.dim_names(), ElementsAre("n", ""));
  EXPECT_EQ(TensorDescriptor::FromProto(tensor.ToProto()), tensor);
}

TEST(TensorDescriptor, UidZeroDiffersFromNoneAndCanBeCleared) {
  TensorDescriptor tensor;
  EXPECT_TRUE(tensor.SetUid(0).has_uid());
  EXPECT_NE(tensor, TensorDescriptor());
  EXPECT_FALSE(tensor.SetUid(5).ClearUid().has_uid());
  EXPECT_EQ(tensor.uid(), 0);
}

TEST(TensorDescriptor, OutputIsTheOppositeOfVirtual) {
  EXPECT_FALSE(Matrix().SetVirtual().SetOutput().is_virtual());
  EXPECT_TRUE(Matrix().SetOutput(false).is_virtual());
  EXPECT_FALSE(Matrix().SetOutput().SetVirtual().is_output());
}

TEST(TensorDescriptor, RaggedOffsetCanBeSetAndCleared) {
  TensorDescriptor tensor = Matrix().SetRaggedOffset(3, 8);
  EXPECT_THAT(tensor.ragged_offset_uid(), Optional(3));
  EXPECT_EQ(tensor.ragged_offset_multiplier(), 8);
  EXPECT_EQ(tensor.ClearRaggedOffset(), Matrix());
}

TEST(TensorDescriptor, AValueSetsDimsStridesAndType) {
  const TensorDescriptor scalar = Matrix().SetValue(2.5F);
  EXPECT_THAT(scalar.dims(), ElementsAre(1));
  EXPECT_THAT(scalar.strides(), ElementsAre(1));
  EXPECT_EQ(scalar.data_type(), DataType::kFloat32);
  EXPECT_EQ(scalar.value()->float32(), 2.5F);
  EXPECT_EQ(TensorDescriptor::FromProto(ParseText<v1::Tensor>("value {float32: 2.5}")), scalar);

  EXPECT_EQ(Matrix().SetValue(2.5).data_type(), DataType::kFloat64);
  EXPECT_EQ(Matrix().SetValue(uint8_t{2}).data_type(), DataType::kUint8);
  EXPECT_EQ(Matrix().SetValue(int8_t{2}).data_type(), DataType::kInt8);
  EXPECT_EQ(Matrix().SetValue(2).data_type(), DataType::kInt32);
  EXPECT_EQ(Matrix().SetValue(int64_t{2}).data_type(), DataType::kInt64);
  EXPECT_EQ(Matrix().SetValue(true).data_type(), DataType::kBool);
  EXPECT_FALSE(Matrix().SetValue(true).ClearValue().is_by_value());
}

TEST(TensorDescriptor, ValidatesWithoutAGraph) {
  EXPECT_THAT(Matrix().Validate(), IsOk());
  EXPECT_THAT(Matrix().SetVirtual().Validate(), IsOk());
  EXPECT_THAT(Matrix().SetStrides({0, 1}).Validate(), IsOk());
  EXPECT_THAT(Matrix().SetAlignment(1).Validate(), IsOk());
  EXPECT_THAT(Matrix().SetAlignment(64).Validate(), IsOk());
  EXPECT_THAT(Matrix().SetValue(1).Validate(), IsOk());
  EXPECT_THAT(Matrix().SetValue(1).SetRuntimeValue().Validate(), IsOk());
  EXPECT_THAT(Matrix().SetRuntimeValue().Validate(), IsOk());
}

TEST(TensorDescriptor, NeedsATypeAndDims) {
  EXPECT_EQ(Faults(TensorDescriptor()), "ATTRIBUTE_NOT_SET data_type; ATTRIBUTE_NOT_SET dims");
  EXPECT_EQ(Faults(Matrix().SetDataType(static_cast<DataType>(99))), "INVALID_VALUE data_type");
}

TEST(TensorDescriptor, RefusesBadDims) {
  EXPECT_EQ(Faults(Matrix().SetDims({0, 4, -1})), "INVALID_VALUE dims[0]; INVALID_VALUE dims[2]");
  EXPECT_EQ(Faults(Matrix().SetDims({1, 1, 1, 1, 1, 1, 1, 1, 1, 1})), "INVALID_VALUE dims");
  EXPECT_EQ(Faults(Matrix().SetDims({1LL << 40, 1LL << 40})), "INVALID_VALUE dims");
  EXPECT_EQ(Faults(Matrix().SetDimNames({"n"})), "INVALID_VALUE dim_names");
}

TEST(TensorDescriptor, RefusesBadStrides) {
  EXPECT_EQ(Faults(Matrix().SetStrides({1})), "INVALID_VALUE strides");
  EXPECT_EQ(Faults(Matrix().SetStrides({8, -1})), "INVALID_VALUE strides[1]");
}

TEST(TensorDescriptor, AlignmentIsAPositivePowerOfTwo) {
  for (const int64_t bytes : {int64_t{0}, int64_t{-16}, int64_t{24}, INT64_MIN}) {
    EXPECT_EQ(Faults(Matrix().SetAlignment(bytes)), "INVALID_VALUE alignment") << bytes;
  }
  EXPECT_EQ(Matrix().SetName("x").SetAlignment(24).Validate().message(),
            "tensor \"x\": alignment is 24; expected a positive power of two");
}

TEST(TensorDescriptor, RefusesBadScalars) {
  EXPECT_EQ(Faults(Matrix().SetValue(1).SetVirtual()), "INVALID_VALUE is_virtual");
  EXPECT_EQ(Faults(Matrix().SetRuntimeValue().SetVirtual()), "INVALID_VALUE is_virtual");
  EXPECT_EQ(Faults(Matrix().SetValue(1).SetDims({2})), "INVALID_VALUE dims");
  EXPECT_EQ(Faults(Matrix().SetValue(1).SetDataType(DataType::kBool)), "INVALID_VALUE data_type");
  EXPECT_EQ(Faults(Matrix().SetValue(ParseText<v1::Scalar>("uint8: 256"))),
            "INVALID_VALUE value.uint8");
  EXPECT_EQ(Faults(Matrix().SetValue(ParseText<v1::Scalar>("int8: -129"))),
            "INVALID_VALUE value.int8");
}

TEST(TensorDescriptor, LogicalEqualityIgnoresOnlyUidAndName) {
  for (const TensorDescriptor& renamed : {Matrix().SetUid(1), Matrix().SetName("x")}) {
    EXPECT_TRUE(renamed.LogicallyEquals(Matrix()));
    EXPECT_NE(renamed, Matrix());
  }
  EXPECT_EQ(Matrix().SetAlignment(16), Matrix());
  for (const TensorDescriptor& other :
       {Matrix().SetVirtual(), Matrix().SetDataType(DataType::kBFloat16), Matrix().SetDims({8, 4}),
        Matrix().SetStrides({1, 4}), Matrix().SetAlignment(32), Matrix().SetRaggedOffset(1)}) {
    EXPECT_FALSE(other.LogicallyEquals(Matrix())) << other.ToString();
  }
}

TEST(TensorDescriptor, ScalarsDifferByValueAndByKind) {
  const TensorDescriptor constant = Matrix().SetValue(2.5F);
  EXPECT_TRUE(constant.LogicallyEquals(Matrix().SetValue(2.5F)));
  EXPECT_FALSE(constant.LogicallyEquals(Matrix().SetValue(3.5F)));
  EXPECT_FALSE(constant.LogicallyEquals(Matrix().SetValue(2.5F).SetRuntimeValue()));
}

}  // namespace
}  // namespace kernelwire
