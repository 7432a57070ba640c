#pragma once

// The attributes of each op, for OperationBuilder. ops.proto and attention.proto say what they
// mean.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/builder/attribute.h"
#include "graph/ir/tensor_descriptor.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire::client {

template <typename Message>
struct OpOf {
  using Proto = Message;

  template <typename T>
  using One = Attribute<Proto, T>;
  template <typename T>
  using Optional = Attribute<Proto, std::optional<T>>;
  template <typename T>
  using List = Attribute<Proto, std::vector<T>>;

  using Operand = One<TensorDescriptor>;
  using OptionalOperand = Optional<TensorDescriptor>;
  using Operands = List<TensorDescriptor>;
};

struct Matmul : OpOf<v1::Matmul> {
  static constexpr Operand kA{"a"}, kB{"b"}, kC{"c"};
  static constexpr OptionalOperand kAScale{"a_scale"}, kBScale{"b_scale"},
      kBZeroPoint{"b_zero_point"}, kCScale{"c_scale"};
};

struct GroupedMatmul : OpOf<v1::GroupedMatmul> {
  static constexpr Operand kA{"a"}, kB{"b"}, kGroups{"groups"}, kC{"c"};
  static constexpr OptionalOperand kBias{"bias"}, kBScale{"b_scale"}, kBZeroPoint{"b_zero_point"};
};

struct Attention : OpOf<v1::Attention> {
  static constexpr Operand kQ{"q"}, kK{"k"}, kV{"v"}, kO{"o"};
  static constexpr OptionalOperand kLse{"lse"}, kSoftmax{"softmax"}, kQLens{"q_lens"},
      kKvLens{"kv_lens"}, kPageTable{"page_table"}, kQOffset{"q_offset"}, kMask{"mask"},
      kAlibiSlopes{"alibi_slopes"}, kSinks{"sinks"}, kKScale{"k_scale"}, kVScale{"v_scale"},
      kDropoutSeed{"dropout_seed"}, kDropoutOffset{"dropout_offset"};
  static constexpr Optional<double> kScale{"scale"}, kSoftcap{"softcap"};
  static constexpr One<bool> kCausal{"causal"}, kTraining{"training"};
  static constexpr One<v1::QueryAlignment> kAlignment{"alignment"};
  static constexpr Optional<int64_t> kWindowLeft{"window_left"}, kWindowRight{"window_right"};
  static constexpr One<double> kDropout{"dropout"};
  static constexpr List<v1::AttentionBackend> kBackends{"backends"};
};

struct MergeAttention : OpOf<v1::MergeAttention> {
  static constexpr Operands kPartialO{"partial_o"}, kPartialLse{"partial_lse"};
  static constexpr Operand kO{"o"};
  static constexpr OptionalOperand kLse{"lse"};
};

struct Pointwise : OpOf<v1::Pointwise> {
  static constexpr One<v1::PointwiseMode> kMode{"mode"};
  static constexpr Operands kInputs{"inputs"};
  static constexpr Operand kOutput{"output"};
  static constexpr Optional<double> kReluLowerClip{"relu_lower_clip"},
      kReluUpperClip{"relu_upper_clip"}, kReluSlope{"relu_slope"}, kSwishBeta{"swish_beta"},
      kEluAlpha{"elu_alpha"}, kSoftplusBeta{"softplus_beta"};
};

struct LayerNorm : OpOf<v1::LayerNorm> {
  static constexpr Operand kX{"x"}, kY{"y"};
  static constexpr OptionalOperand kScale{"scale"}, kBias{"bias"}, kMean{"mean"},
      kInvStd{"inv_std"};
  static constexpr Optional<double> kEpsilon{"epsilon"};
  static constexpr Optional<int32_t> kAxis{"axis"};
};

struct RmsNorm : OpOf<v1::RmsNorm> {
  static constexpr Operand kX{"x"}, kY{"y"};
  static constexpr OptionalOperand kScale{"scale"};
  static constexpr Optional<double> kEpsilon{"epsilon"};
  static constexpr Optional<int32_t> kAxis{"axis"};
};

struct Softmax : OpOf<v1::Softmax> {
  static constexpr Operand kX{"x"}, kY{"y"};
  static constexpr Optional<int32_t> kAxis{"axis"};
};

struct Reduce : OpOf<v1::Reduce> {
  static constexpr One<v1::ReduceMode> kMode{"mode"};
  static constexpr Operand kX{"x"}, kY{"y"};
  static constexpr List<int32_t> kAxes{"axes"};
  static constexpr One<bool> kKeepDims{"keep_dims"};
};

struct Argmax : OpOf<v1::Argmax> {
  static constexpr Operand kX{"x"}, kIndices{"indices"};
  static constexpr Optional<int32_t> kAxis{"axis"};
  static constexpr One<bool> kKeepDims{"keep_dims"};
};

struct TopK : OpOf<v1::TopK> {
  static constexpr Operand kX{"x"}, kValues{"values"}, kIndices{"indices"};
  static constexpr One<int64_t> kK{"k"};
  static constexpr Optional<int32_t> kAxis{"axis"};
  static constexpr One<bool> kSmallest{"smallest"};
};

struct Cumsum : OpOf<v1::Cumsum> {
  static constexpr Operand kX{"x"}, kY{"y"};
  static constexpr Optional<int32_t> kAxis{"axis"};
  static constexpr One<bool> kExclusive{"exclusive"}, kReverse{"reverse"};
};

struct Reshape : OpOf<v1::Reshape> {
  static constexpr Operand kInput{"input"}, kOutput{"output"};
  static constexpr List<int64_t> kDims{"dims"};
  static constexpr List<std::string> kDimNames{"dim_names"};
};

struct Transpose : OpOf<v1::Transpose> {
  static constexpr Operand kInput{"input"}, kOutput{"output"};
  static constexpr List<int32_t> kPermutation{"permutation"};
};

struct Slice : OpOf<v1::Slice> {
  static constexpr Operand kInput{"input"}, kOutput{"output"};
  static constexpr List<v1::Slice::Range> kRanges{"ranges"};
};

struct Broadcast : OpOf<v1::Broadcast> {
  static constexpr Operand kInput{"input"}, kOutput{"output"};
  static constexpr List<int64_t> kDims{"dims"};
  static constexpr List<std::string> kDimNames{"dim_names"};
};

struct Iota : OpOf<v1::Iota> {
  static constexpr Operand kOutput{"output"};
  static constexpr One<int64_t> kSize{"size"};
  static constexpr One<std::string> kSizeName{"size_name"};
};

struct Concatenate : OpOf<v1::Concatenate> {
  static constexpr Operands kInputs{"inputs"};
  static constexpr Operand kOutput{"output"};
  static constexpr One<int32_t> kAxis{"axis"};
};

struct Gather : OpOf<v1::Gather> {
  static constexpr Operand kData{"data"}, kIndices{"indices"}, kOutput{"output"};
  static constexpr One<int32_t> kAxis{"axis"};
  static constexpr One<bool> kWrapNegative{"wrap_negative"};
};

struct Rope : OpOf<v1::Rope> {
  static constexpr Operand kX{"x"}, kCos{"cos"}, kSin{"sin"}, kY{"y"};
  static constexpr OptionalOperand kPositions{"positions"};
  static constexpr One<bool> kInterleaved{"interleaved"};
};

struct CacheAppend : OpOf<v1::CacheAppend> {
  static constexpr Operand kCache{"cache"}, kValues{"values"}, kPositions{"positions"},
      kOutput{"output"};
  static constexpr OptionalOperand kLengths{"lengths"}, kPageTable{"page_table"}, kScale{"scale"};
};

struct Sample : OpOf<v1::Sample> {
  static constexpr Operand kLogits{"logits"}, kTokens{"tokens"};
  static constexpr OptionalOperand kTemperature{"temperature"}, kTopK{"top_k"}, kTopP{"top_p"},
      kMinP{"min_p"}, kSeed{"seed"}, kOffset{"offset"}, kEntryOffsets{"entry_offsets"},
      kEntryTokens{"entry_tokens"}, kBias{"bias"}, kFactor{"factor"}, kPenalty{"penalty"},
      kScores{"scores"}, kLogprobs{"logprobs"}, kTopTokens{"top_tokens"},
      kTopLogprobs{"top_logprobs"};
  static constexpr One<int64_t> kTopCount{"top_count"};
};

struct Quantize : OpOf<v1::Quantize> {
  static constexpr Operand kX{"x"}, kScale{"scale"}, kY{"y"};
  static constexpr OptionalOperand kZeroPoint{"zero_point"};
  static constexpr Optional<int32_t> kAxis{"axis"};
  static constexpr One<int64_t> kBlockSize{"block_size"};
};

struct Dequantize : OpOf<v1::Dequantize> {
  static constexpr Operand kX{"x"}, kScale{"scale"}, kY{"y"};
  static constexpr OptionalOperand kZeroPoint{"zero_point"};
  static constexpr Optional<int32_t> kAxis{"axis"};
  static constexpr One<int64_t> kBlockSize{"block_size"};
};

}  // namespace kernelwire::client
