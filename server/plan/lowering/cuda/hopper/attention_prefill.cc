#include <algorithm>
#include <cstdint>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/hopper/attention.h"
#include "server/plan/lowering/common/attention/axes.h"
#include "server/plan/lowering/cuda/hopper/attention.h"
#include "server/plan/lowering/cuda/hopper/attention_problem.h"

namespace kernelwire::cuda {
namespace {

absl::Status CheckPlainScores(const HopperAttentionProblem& problem) {
  const v1::Attention& attention = problem.attention;
  if (attention.has_softcap() || attention.has_alibi_slopes() || attention.has_mask() ||
      problem.drops()) {
    return Decline("it takes no softcap, ALiBi, mask or dropout");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status HopperPrefillSupports(const Operation& operation, const VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  ABSL_RETURN_IF_ERROR(problem.CheckDeviceAndSize(builder.device()));
  if (problem.attention.has_page_table() &&
      !problem.k.dim(kVectorAxes.row).IsMultipleOf(hopper::kPageSizeMultiple)) {
    return Decline("it needs a page size that is a multiple of ", hopper::kPageSizeMultiple);
  }
  if (!IsHalf(problem.q_type) || problem.k_type != problem.q_type ||
      problem.v_type != problem.q_type || problem.o_type != problem.q_type) {
    return problem.DeclineTypes("all in float16 or all in bfloat16");
  }
  return absl::OkStatus();
}

absl::Status LowerHopperPrefill(const Operation& operation, VariantBuilder& builder) {
  const auto prefill = HopperAttentionProblem(operation, builder).q_type == DataType::kFloat16
                           ? hopper::LaunchPrefill<DataType::kFloat16>
                           : hopper::LaunchPrefill<DataType::kBFloat16>;
  return LowerHopperAttention(operation, kHopperAttentionNeeds, builder,
                              [prefill](auto& operands, auto& context, auto launch) {
                                return prefill(operands.Resolve(context), launch);
                              });
}

absl::Status HopperFp8Supports(const Operation& operation, const VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  ABSL_RETURN_IF_ERROR(problem.CheckDeviceAndSize(builder.device()));
  if (problem.q_type != DataType::kFp8E4M3 || problem.k_type != problem.q_type ||
      problem.v_type != problem.q_type || !IsHalf(problem.o_type)) {
    return problem.DeclineTypes("fp8_e4m3 with a 16-bit o");
  }
  if (problem.rows_per_kv_head() <= hopper::kDecodeTileRows) {
    return Decline("a KV head has ", problem.rows_per_kv_head(), " query rows, and transposing v ",
                   "pays only for more than ", hopper::kDecodeTileRows);
  }
  if (problem.k.ragged || problem.attention.has_page_table()) {
    return Decline("it takes no ragged or paged keys");
  }
  return CheckPlainScores(problem);
}

absl::Status LowerHopperFp8(const Operation& operation, VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  builder.Note("rounds the probabilities to fp8_e4m3, and reads a transposed copy of v");
  const ValueId transposed =
      builder.Temporary(problem.v_type, {std::max<int64_t>(problem.batch, 1), problem.kv_heads,
                                         RoundUp(problem.v_head_dim, hopper::kRowAlignmentBytes),
                                         hopper::TransposedKeys(problem.keys)});
  return LowerHopperAttention(operation, kHopperAttentionNeeds, builder,
                              [transposed](auto& operands, auto& context, auto launch) {
                                return hopper::LaunchFp8Prefill(operands.Resolve(context),
                                                                context[transposed].data, launch);
                              });
}

}  // namespace kernelwire::cuda
