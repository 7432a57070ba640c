#include "graph/ir/data_type.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <initializer_list>

#include "absl/status/status_matchers.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/element.h"
#include "gmock/gmock.h"
#include "graph/ir/scalar.h"
#include "graph/ir/tensor_descriptor.h"
#include "gtest/gtest.h"
#include "tests/support/parse_graph.h"

namespace kernelwire {
namespace {

using enum DataType;
using testing::ElementsAre;

TEST(DataType, AllSixteenAreValidInADescriptorAndCanBeCast) {
  for (int number = 1; number <= 16; ++number) {
    const auto wire = static_cast<v1::DataType>(number);
    const DataType type = FromProto(wire);
    EXPECT_EQ(ToProto(type), wire);
    EXPECT_EQ("DATA_TYPE_" + absl::AsciiStrToUpper(NameOf(type)), v1::DataType_Name(wire));
    EXPECT_THAT(TensorDescriptor().SetDims({3}).SetDataType(type).Validate(), absl_testing::IsOk());
    const Graph graph = ParseGraph(absl::StrCat(
        "tensors {uid: 1 dims: 3 data_type: ", number, "} tensors {uid: 2 data_type: ", 17 - number,
        "} nodes {pointwise {mode: POINTWISE_MODE_CAST inputs: 1 output: 2}}"));
    EXPECT_EQ(graph.tensors()[graph.inputs()[0]].type, type);
  }
}

TEST(DataType, ANumberOutsideTheEnumReadsAsUnset) {
  EXPECT_EQ(FromProto(static_cast<v1::DataType>(17)), kUnset);
  EXPECT_EQ(FromProto(static_cast<v1::DataType>(257)), kUnset);
}

TEST(DataType, SubByteTypesShareBytes) {
  EXPECT_EQ(BytesOf(kInt4, 3), 2);
  EXPECT_EQ(BytesOf(kFp4E2M1, 16), 8);
  EXPECT_EQ(BytesOf(kFp6E2M3, 4), 3);
  EXPECT_EQ(BytesOf(kFp6E3M2, 5), 4);
  EXPECT_EQ(BytesOf(kBool, 5), 5);
}

TEST(DataType, ElementsAreStoredLowestBitFirst) {
  const auto stored = [](DataType type, std::initializer_list<double> values) {
    alignas(uint32_t) std::array<uint8_t, 4> bytes = {};
    int64_t index = 0;
    for (const double value : values) StoreElement(bytes.data(), type, index++, value);
    return bytes;
  };
  EXPECT_THAT(stored(kInt32, {0x04030201}), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(stored(kInt4, {1, -2, 7}), ElementsAre(0xE1, 0x07, 0, 0));
  EXPECT_THAT(stored(kFp4E2M1, {0.5, -6}), ElementsAre(0xF1, 0, 0, 0));
  // The codes 1, 2, 3 and 63.
  EXPECT_THAT(stored(kFp6E2M3, {0.125, 0.25, 0.375, -7.5}), ElementsAre(0x81, 0x30, 0xFC, 0));
}

TEST(DataType, E8M0IsAPowerOfTwoWithBias127) {
  EXPECT_EQ(Decode<double>(kFp8E8M0, 0), 0x1p-127);
  EXPECT_EQ(Decode<double>(kFp8E8M0, 127), 1);
  EXPECT_EQ(Decode<double>(kFp8E8M0, 0xFE), 0x1p127);
  EXPECT_TRUE(std::isnan(Decode<double>(kFp8E8M0, 0xFF)));
}

TEST(DataType, CastRoundsToNearestEvenAndOverflowsAsMlDtypesDoes) {
  const auto cast = [](DataType type, double x) { return Decode<double>(type, Encode(type, x)); };
  EXPECT_EQ(cast(kFloat16, 2049), 2048);
  EXPECT_EQ(cast(kFloat16, 2051), 2052);
  EXPECT_EQ(cast(kFp8E5M2, 1e6), INFINITY);
  EXPECT_TRUE(std::isnan(cast(kFp8E4M3, 1e6)));
  EXPECT_EQ(cast(kFp4E2M1, 1e6), 6);
}

TEST(DataType, QuantizeRoundsToNearestEvenAndSaturates) {
  const auto quantize = [](DataType type, double x) {
    return Decode<double>(type, EncodeSaturated(type, x));
  };
  EXPECT_EQ(quantize(kInt8, 2.5), 2);
  EXPECT_EQ(quantize(kInt8, 3.5), 4);
  EXPECT_EQ(quantize(kInt4, -100), -8);
  EXPECT_EQ(quantize(kFp8E4M3, 1e6), 448);
  EXPECT_EQ(quantize(kFp8E5M2, 1e6), 57344);
}

TEST(DataType, OcpFp8IsE4M3AndE5M2Only) {
  for (int number = 0; number <= 16; ++number) {
    const auto type = static_cast<DataType>(number);
    EXPECT_EQ(IsOcpFp8(type), type == kFp8E4M3 || type == kFp8E5M2) << NameOf(type);
  }
}

TEST(Scalar, GivesTheBitsOfOneElement) {
  const auto code = [](std::string_view text, DataType type) {
    return CodeOf(ParseText<v1::Scalar>(text), type);
  };
  EXPECT_EQ(code("float32: 2.5", kFloat32), std::bit_cast<uint32_t>(2.5F));
  EXPECT_EQ(code("float16: 1", kFloat16), 0x3C00U);
  EXPECT_EQ(code("bfloat16: -2", kBFloat16), 0xC000U);
  EXPECT_EQ(code("int8: -1", kInt8), 0xFFU);
  EXPECT_EQ(code("int64: 9007199254740993", kInt64), 9007199254740993U);
  EXPECT_EQ(code("int8: -1", kInt32), 0xFFFFFFFFU);
  EXPECT_EQ(code("int32: 3", kFloat64), std::bit_cast<uint64_t>(3.0));
  EXPECT_EQ(code("float16: 2049", kInt32), 2048U);
}

}  // namespace
}  // namespace kernelwire
