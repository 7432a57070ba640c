#include "server/plan/lowering/common/attention/operands.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "server/plan/lowering/common/attention/axes.h"
#include "server/plan/lowering/common/attention/problem.h"
#include "server/plan/lowering/cuda/launch_status.h"

namespace kernelwire {
namespace {

// Adds a step that fills a contiguous value with zeros.
void EmitZeroFill(ValueId id, VariantBuilder& builder) {
  builder.Emit([id, device = builder.device().kind](const StepContext& context) {
    const TensorRef tensor = context[id];
    const int64_t bytes = BytesOf(tensor.type, tensor.volume());
    if (bytes == 0) return absl::OkStatus();
    if (device == DeviceKind::kCuda) {
      return cuda::LaunchStatus(
          cudaMemsetAsync(tensor.data, 0, bytes, context.launch_context().cuda_stream));
    }
    std::memset(tensor.data, 0, bytes);
    return absl::OkStatus();
  });
}

bool RepeatsElements(const Value& value) {
  for (int axis = 0; axis < value.rank(); ++axis) {
    if (value.dim(axis) != 1 && value.stride(axis) == 0) return true;
  }
  return false;
}

// Stages q, k, v and o through temporaries where the kernel cannot take them as they are.
class Stager {
 public:
  // The value that the kernel gets, and the view of it without padding.
  struct Staged {
    ValueId whole;
    ValueId part;
  };

  Stager(const AttentionOperands::Needs& needs, DataType q_type, VariantBuilder& builder)
      : needs_(needs),
        granule_(std::max<int64_t>(needs.row_alignment_bytes * 8 / BitsOf(q_type), 1)),
        builder_(builder) {}

  Staged Stage(ValueId id, DataType type, std::string_view operand) {
    const Value& value = builder_.value(id);
    if (value.type == type && Fits(value)) return {.whole = id, .part = id};
    builder_.Note(absl::StrCat(
        "copied ", operand, ": the kernel takes ", type,
        granule_ > 1 ? absl::StrCat(" in aligned rows of a multiple of ", granule_) : ""));
    Dims dims = value.dims;
    dims.back() = RoundUp(builder_.Largest(dims.back()), granule_);
    const ValueId whole = builder_.Temporary(type, dims);
    if (dims == value.dims) return {.whole = whole, .part = whole};
    return {.whole = whole, .part = builder_.View(whole, value.dims, ContiguousStrides(dims))};
  }

  absl::StatusOr<ValueId> Input(int64_t operand_id, DataType type, std::string_view operand) {
    const auto id = static_cast<ValueId>(operand_id);
    const auto [whole, part] = Stage(id, type, operand);
    if (part != whole) EmitZeroFill(whole, builder_);
    if (part != id) ABSL_RETURN_IF_ERROR(builder_.Copy(id, part));
    return whole;
  }

 private:
  bool Fits(const Value& value) const {
    if (needs_.distinct_rows && RepeatsElements(value)) return false;
    if (needs_.row_alignment_bytes == 0) return true;
    return value.dim(-1).IsMultipleOf(granule_) &&
           value.HasAlignedRows(
               std::min(needs_.row_alignment_bytes, BytesOf(value.type, granule_)));
  }

  AttentionOperands::Needs needs_;
  int64_t granule_;  // In elements: what head dims are multiples of.
  VariantBuilder& builder_;
};

int32_t Window(int64_t keys) {
  return static_cast<int32_t>(keys >= 0 && keys < kUnboundedWindow ? keys : kUnboundedWindow);
}

// Kernels multiply by the cap and by its inverse, so both must be well within their type's range.
double Softcap(double cap, bool in_float64) {
  const double limit = in_float64 ? 0x1p1000 : 0x1p100;
  return std::clamp(cap, 1 / limit, limit);
}

AttentionParams AttributesOf(const v1::Attention& attention, bool in_float64) {
  AttentionParams params;
  params.window_left = Window(attention.window_left());
  params.window_right = attention.causal() ? 0 : Window(attention.window_right());
  params.scale = attention.scale();
  if (attention.has_softcap()) params.softcap = Softcap(attention.softcap(), in_float64);
  params.dropout = attention.training() ? static_cast<float>(attention.dropout()) : 0;
  return params;
}

}  // namespace

absl::StatusOr<AttentionOperands> AttentionOperands::Prepare(const Operation& operation,
                                                             const Needs& needs,
                                                             VariantBuilder& builder) {
  const v1::Attention& attention = operation.node.attention();
  const AttentionProblem problem = AttentionProblem::Of(operation, builder);
  const DataType real_type = problem.in_float64 ? DataType::kFloat64 : DataType::kFloat32;
  AttentionOperands self;
  ABSL_ASSIGN_OR_RETURN(self.sequences_,
                        AttentionSequences::Prepare(attention, needs.checks_sequences, builder));
  self.attributes_ = AttributesOf(attention, problem.in_float64);
  self.lse_ = Optional(attention.has_lse(), attention.lse());
  self.alibi_slopes_ = Optional(attention.has_alibi_slopes(), attention.alibi_slopes());
  self.sinks_ = Optional(attention.has_sinks(), attention.sinks());
  self.k_scale_ = Optional(attention.has_k_scale(), attention.k_scale());
  self.v_scale_ = Optional(attention.has_v_scale(), attention.v_scale());
  self.dropout_seed_ = Optional(attention.has_dropout_seed(), attention.dropout_seed());
  self.dropout_offset_ = Optional(attention.has_dropout_offset(), attention.dropout_offset());

  const DataType q_type = needs.q_type != DataType::kUnset ? needs.q_type : problem.q_type;
  const DataType v_type = needs.v_type != DataType::kUnset ? needs.v_type : problem.v_type;
  Stager stager(needs, q_type, builder);
  ABSL_ASSIGN_OR_RETURN(self.q_, stager.Input(attention.q(), q_type, "q"));
  ABSL_ASSIGN_OR_RETURN(self.k_, stager.Input(attention.k(), problem.k_type, "k"));
  ABSL_ASSIGN_OR_RETURN(self.v_, stager.Input(attention.v(), v_type, "v"));

  // Two threads cannot write the same byte, so a sub-byte o goes through a temporary.
  const bool writes_o_type =
      needs.q_type != DataType::kUnset ? problem.o_type == q_type : !IsSubByte(problem.o_type);
  const auto o = static_cast<ValueId>(attention.o());
  const auto [whole, part] = stager.Stage(o, writes_o_type ? problem.o_type : real_type, "o");
  self.o_ = whole;
  if (part != o) self.final_copies_.emplace_back(part, o);

  if (attention.has_softmax()) {
    const auto id = static_cast<ValueId>(attention.softmax());
    const Value& softmax = builder.value(id);
    self.softmax_ = id;
    if (!softmax.IsContiguous() || IsSubByte(softmax.type)) {
      self.softmax_ = builder.Temporary(real_type, softmax.dims);
      self.final_copies_.emplace_back(*self.softmax_, id);
    }
    EmitZeroFill(*self.softmax_, builder);
  }

  self.mask_ = Optional(attention.has_mask(), attention.mask());
  if (self.mask_) {
    const DataType type = builder.value(*self.mask_).type;
    if (type != DataType::kBool && !IsHalf(type) && type != DataType::kFloat32 &&
        type != real_type) {
      ABSL_ASSIGN_OR_RETURN(self.mask_,
                            builder.Contiguous(*self.mask_, DataType::kFloat32, "mask"));
    }
  }
  return self;
}

absl::Status AttentionOperands::Finish(VariantBuilder& builder) const {
  for (const auto& [from, to] : final_copies_) ABSL_RETURN_IF_ERROR(builder.Copy(from, to));
  return absl::OkStatus();
}

AttentionParams AttentionOperands::Resolve(const StepContext& context) const {
  const TensorRef q = context[q_];
  const TensorRef v = context[v_];
  AttentionParams params = attributes_;
  sequences_.Resolve(context, params);
  params.q_heads = static_cast<int32_t>(q.dim(kVectorAxes.head));
  params.kv_heads = static_cast<int32_t>(v.dim(kVectorAxes.head));
  params.head_dim = static_cast<int32_t>(q.dim(kVectorAxes.last));
  params.v_head_dim = static_cast<int32_t>(v.dim(kVectorAxes.last));

  params.q = kVectorAxes.Of(q);
  params.k = kVectorAxes.Of(context[k_]);
  params.v = kVectorAxes.Of(v);
  params.o = kVectorAxes.Of(context[o_]);
  params.lse = kLseAxes.Of(context[lse_]);
  params.mask = kScoreAxes.Of(context[mask_]);
  params.mask_rows = static_cast<int32_t>(AttentionAxes::Size(context[mask_], kScoreAxes.row));
  params.mask_keys = static_cast<int32_t>(AttentionAxes::Size(context[mask_], kScoreAxes.last));
  params.softmax = kScoreAxes.Of(context[softmax_]);
  params.alibi_slopes = kPerHeadAxes.Of(context[alibi_slopes_]);
  params.sinks = kPerHeadAxes.Of(context[sinks_]);
  params.k_scale = kPerHeadAxes.Of(context[k_scale_]);
  params.v_scale = kPerHeadAxes.Of(context[v_scale_]);
  params.dropout_seed = static_cast<const int64_t*>(context[dropout_seed_].data);
  params.dropout_offset = static_cast<const int64_t*>(context[dropout_offset_].data);
  return params;
}

}  // namespace kernelwire
