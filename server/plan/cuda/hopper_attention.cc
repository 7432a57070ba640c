#include "server/plan/cuda/hopper_attention.h"

#include <algorithm>
#include <cstdint>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/attention/hopper/prefill.h"
#include "server/plan/attention_operands.h"
#include "server/plan/cuda/launch_status.h"

namespace kernelwire::cuda {
namespace {

template <typename... Parts>
absl::Status Decline(const Parts&... parts) {
  return absl::UnimplementedError(absl::StrCat(parts...));
}

absl::Status Supports(const Operation& operation, const VariantBuilder& builder) {
  const v1::Attention& attention = operation.node.attention();
  const Value& q = builder.value(attention.q());
  const Value& k = builder.value(attention.k());
  const Value& v = builder.value(attention.v());
  const Value& o = builder.value(attention.o());

  if (builder.device().compute_capability != hopper::kComputeCapability) {
    return Decline("needs sm_90, and the device is sm_", builder.device().compute_capability);
  }
  if (!IsHalf(q.type) || k.type != q.type || v.type != q.type || o.type != q.type) {
    return Decline("needs q, k, v and o all in float16 or all in bfloat16, not ", q.type, ", ",
                   k.type, ", ", v.type, " and ", o.type);
  }
  const int64_t head_dim = std::max(builder.Largest(q.dim(-1)), builder.Largest(v.dim(-1)));
  if (head_dim > hopper::kMaxHeadDim) {
    return Decline("takes head_dim up to ", hopper::kMaxHeadDim, ", not ", head_dim);
  }
  if (attention.has_softmax()) return Decline("does not return the softmax weights");
  if (attention.has_page_table() && !k.dim(1).IsMultipleOf(hopper::kPageSizeMultiple)) {
    return Decline("needs a page size that is a multiple of ", hopper::kPageSizeMultiple);
  }
  return absl::OkStatus();
}

absl::Status Lower(const Operation& operation, VariantBuilder& builder) {
  const AttentionOperands::Needs needs{.row_alignment_bytes = hopper::kRowAlignmentBytes,
                                       .distinct_rows = true};
  ABSL_ASSIGN_OR_RETURN(const auto operands, AttentionOperands::Prepare(operation, needs, builder));
  builder.Emit([operands, multiprocessors = builder.device().processors,
                l2_bytes = builder.device().l2_bytes](const StepContext& context) {
    return LaunchStatus(
        hopper::LaunchPrefill(operands.Resolve(context), {.stream = context.stream().cuda_stream,
                                                          .counter = context.stream().counters,
                                                          .multiprocessors = multiprocessors,
                                                          .l2_bytes = l2_bytes}));
  });
  return operands.Finish(builder);
}

}  // namespace

Lowering HopperAttentionLowering() {
  return {v1::Node::kAttention, "flash_attn/hopper", Supports, Lower};
}

}  // namespace kernelwire::cuda
