#include "client/cpp/builder/ops.h"

#include <concepts>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.pb.h"
#include "gtest/gtest.h"
#include "kernelwire/v1/operand.pb.h"

namespace kernelwire::client {
namespace {

using google::protobuf::FieldDescriptor;

// Both say "optional double epsilon": one from the header, and one from the .proto file.

template <typename Proto, typename Held>
std::string Declaration(Attribute<Proto, Held> attribute) {
  using T = typename internal::AttributeTraits<Held>::Element;
  std::string_view type = "message";
  if constexpr (std::same_as<T, TensorDescriptor>) type = "tensor";
  if constexpr (std::same_as<T, bool>) type = "bool";
  if constexpr (std::same_as<T, int32_t>) type = "int32";
  if constexpr (std::same_as<T, int64_t>) type = "int64";
  if constexpr (std::same_as<T, double>) type = "double";
  if constexpr (std::same_as<T, std::string>) type = "string";
  if constexpr (std::is_enum_v<T>) type = google::protobuf::GetEnumDescriptor<T>()->name();
  const char* label = std::same_as<Held, std::vector<T>> ? "repeated " : "optional ";
  return absl::StrCat(std::same_as<Held, T> ? "" : label, type, " ", attribute.name);
}

std::string Declaration(const FieldDescriptor& field) {
  const v1::OperandRole role = field.options().GetExtension(v1::operand);
  std::string_view type = field.enum_type() ? field.enum_type()->name() : field.type_name();
  bool is_optional = field.has_presence();
  if (role != v1::OPERAND_ROLE_UNSPECIFIED) {
    type = "tensor";
    is_optional =
        role == v1::OPERAND_ROLE_OPTIONAL_INPUT || role == v1::OPERAND_ROLE_OPTIONAL_OUTPUT;
  }
  return absl::StrCat(field.is_repeated() ? "repeated " : "", is_optional ? "optional " : "", type,
                      " ", field.name());
}

class OpsTest : public testing::Test {
 protected:
  template <typename Proto, typename... Held>
  void ExpectWholeMessage(Attribute<Proto, Held>... attributes) {
    ExpectFields(*Proto::descriptor(), {Declaration(attributes)...});
  }

  void ExpectFields(const google::protobuf::Descriptor& op, const std::set<std::string>& declared) {
    std::set<std::string> fields;
    for (int i = 0; i < op.field_count(); ++i) fields.insert(Declaration(*op.field(i)));
    EXPECT_EQ(declared, fields) << op.name();
    ++op_count_;
  }

  int op_count_ = 0;
};

TEST_F(OpsTest, DeclareEveryFieldOfEveryOpWithItsType) {
  ExpectWholeMessage(Matmul::kA, Matmul::kB, Matmul::kC, Matmul::kAScale, Matmul::kBScale,
                     Matmul::kBZeroPoint, Matmul::kCScale);
  ExpectWholeMessage(GroupedMatmul::kA, GroupedMatmul::kB, GroupedMatmul::kGroups,
                     GroupedMatmul::kC, GroupedMatmul::kBias, GroupedMatmul::kBScale,
                     GroupedMatmul::kBZeroPoint);
  ExpectWholeMessage(Attention::kQ, Attention::kK, Attention::kV, Attention::kO, Attention::kLse,
                     Attention::kSoftmax, Attention::kQLens, Attention::kKvLens,
                     Attention::kPageTable, Attention::kQOffset, Attention::kMask,
                     Attention::kAlibiSlopes, Attention::kSinks, Attention::kKScale,
                     Attention::kVScale, Attention::kDropoutSeed, Attention::kDropoutOffset,
                     Attention::kScale, Attention::kCausal, Attention::kAlignment,
                     Attention::kWindowLeft, Attention::kWindowRight, Attention::kSoftcap,
                     Attention::kDropout, Attention::kTraining, Attention::kBackends);
  ExpectWholeMessage(MergeAttention::kPartialO, MergeAttention::kPartialLse, MergeAttention::kO,
                     MergeAttention::kLse);
  ExpectWholeMessage(Pointwise::kMode, Pointwise::kInputs, Pointwise::kOutput,
                     Pointwise::kReluLowerClip, Pointwise::kReluUpperClip, Pointwise::kReluSlope,
                     Pointwise::kSwishBeta, Pointwise::kEluAlpha, Pointwise::kSoftplusBeta);
  ExpectWholeMessage(LayerNorm::kX, LayerNorm::kScale, LayerNorm::kBias, LayerNorm::kY,
                     LayerNorm::kMean, LayerNorm::kInvStd, LayerNorm::kEpsilon, LayerNorm::kAxis);
  ExpectWholeMessage(RmsNorm::kX, RmsNorm::kScale, RmsNorm::kY, RmsNorm::kEpsilon, RmsNorm::kAxis);
  ExpectWholeMessage(Softmax::kX, Softmax::kY, Softmax::kAxis);
  ExpectWholeMessage(Reduce::kMode, Reduce::kX, Reduce::kY, Reduce::kAxes, Reduce::kKeepDims);
  ExpectWholeMessage(Argmax::kX, Argmax::kIndices, Argmax::kAxis, Argmax::kKeepDims);
  ExpectWholeMessage(TopK::kX, TopK::kValues, TopK::kIndices, TopK::kK, TopK::kAxis,
                     TopK::kSmallest);
  ExpectWholeMessage(Cumsum::kX, Cumsum::kY, Cumsum::kAxis, Cumsum::kExclusive, Cumsum::kReverse);
  ExpectWholeMessage(Reshape::kInput, Reshape::kOutput, Reshape::kDims, Reshape::kDimNames);
  ExpectWholeMessage(Transpose::kInput, Transpose::kOutput, Transpose::kPermutation);
  ExpectWholeMessage(Slice::kInput, Slice::kOutput, Slice::kRanges);
  ExpectWholeMessage(Broadcast::kInput, Broadcast::kOutput, Broadcast::kDims, Broadcast::kDimNames);
  ExpectWholeMessage(Iota::kOutput, Iota::kSize, Iota::kSizeName);
  ExpectWholeMessage(Concatenate::kInputs, Concatenate::kOutput, Concatenate::kAxis);
  ExpectWholeMessage(Gather::kData, Gather::kIndices, Gather::kOutput, Gather::kAxis,
                     Gather::kWrapNegative);
  ExpectWholeMessage(Rope::kX, Rope::kCos, Rope::kSin, Rope::kPositions, Rope::kY,
                     Rope::kInterleaved);
  ExpectWholeMessage(CacheAppend::kCache, CacheAppend::kValues, CacheAppend::kPositions,
                     CacheAppend::kLengths, CacheAppend::kPageTable, CacheAppend::kScale,
                     CacheAppend::kOutput);
  ExpectWholeMessage(Sample::kLogits, Sample::kTokens, Sample::kTemperature, Sample::kTopK,
                     Sample::kTopP, Sample::kMinP, Sample::kSeed, Sample::kOffset,
                     Sample::kEntryOffsets, Sample::kEntryTokens, Sample::kBias, Sample::kFactor,
                     Sample::kPenalty, Sample::kScores, Sample::kLogprobs, Sample::kTopTokens,
                     Sample::kTopLogprobs, Sample::kTopCount);
  ExpectWholeMessage(Quantize::kX, Quantize::kScale, Quantize::kZeroPoint, Quantize::kY,
                     Quantize::kAxis, Quantize::kBlockSize);
  ExpectWholeMessage(Dequantize::kX, Dequantize::kScale, Dequantize::kZeroPoint, Dequantize::kY,
                     Dequantize::kAxis, Dequantize::kBlockSize);
  EXPECT_EQ(op_count_, v1::Node::descriptor()->FindOneofByName("op")->field_count());
}

}  // namespace
}  // namespace kernelwire::client
