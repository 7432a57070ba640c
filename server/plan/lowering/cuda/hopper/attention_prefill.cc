#include "server/plan/lowering/cuda/hopper/attention_prefill.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/hopper/prefill/length_check.h"
#include "kernels/cuda/attention/hopper/prefill/prefill.h"
#include "server/plan/lowering/common/attention/axes.h"
#include "server/plan/lowering/cuda/hopper/attention.h"

namespace kernelwire::cuda {
namespace {

bool HasPlainScores(const HopperAttentionProblem& problem) {
  const v1::Attention& attention = problem.attention;
  return !attention.has_softcap() && !attention.has_alibi_slopes() && !attention.has_mask() &&
         !problem.drops();
}

// Whether lengths or offsets are tensor data, and there are no pages to check as well.
bool HasOnlyLengthsToCheck(const HopperAttentionProblem& problem) {
  const v1::Attention& attention = problem.attention;
  return !attention.has_page_table() &&
         (problem.q.ragged || problem.k.ragged || attention.has_q_lens() ||
          attention.has_kv_lens() || attention.has_q_offset());
}

absl::Status Lower(const Operation& operation, AttentionOperands::Needs needs,
                   VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  const HopperPrefill prefill(problem, builder);
  std::optional<ValueId> sequences;
  if (HasOnlyLengthsToCheck(problem)) {
    needs.checks_sequences = true;
    constexpr int64_t kWords = sizeof(Sequence) / sizeof(int32_t);
    sequences = builder.Temporary(DataType::kInt32, {problem.batch, kWords});
  }
  return LowerHopperAttention(
      operation, needs, builder,
      [prefill, sequences](auto& operands, auto& context, hopper::Launch launch) {
        AttentionParams params = operands.Resolve(context);
        if (sequences) {
          SequenceCheck check = operands.ResolveCheck(context);
          check.sequences = static_cast<Sequence*>(context[sequences].data);
          if (check.batch > 0) params.sequences = check.sequences;
          const cudaError_t error = hopper::LaunchLengthCheck(check, launch);
          if (error != cudaSuccess) return error;
          launch.dependent = true;
        }
        return prefill.Launch(params, context, launch);
      });
}

}  // namespace

HopperPrefill::HopperPrefill(const HopperAttentionProblem& problem, VariantBuilder& builder) {
  if (!problem.attention.has_mask()) return;
  const Value& mask = builder.value(problem.attention.mask());
  // AttentionOperands turns a mask of any other type into a contiguous one of float32.
  const bool is_as_given =
      mask.type == DataType::kBool || IsHalf(mask.type) || mask.type == DataType::kFloat32;
  const auto size = [&](int axis) -> Dim {
    return mask.rank() + axis < 0 || (is_as_given && mask.stride(axis) == 0) ? 1 : mask.dim(axis);
  };
  const Dim heads = size(kScoreAxes.outer) * size(kScoreAxes.head);
  const Dim rows = size(kScoreAxes.row);
  const Dim keys = size(kScoreAxes.last);
  const int64_t most_keys = builder.Largest(keys);

  const bool may_broadcast_keys = !keys.IsMultipleOf(2) && keys.constant().value_or(1) == 1;
  if (!is_as_given || may_broadcast_keys || !mask.HasAlignedRows(hopper::kRowAlignmentBytes)) {
    builder.Note("copies the mask, unless its rows are contiguous and aligned to 16 bytes");
    const int64_t row_bytes = BytesOf(is_as_given ? mask.type : DataType::kFloat32, most_keys);
    mask_copy_ =
        builder.Temporary(DataType::kUint8, {heads, rows, hopper::CopiedRowBytes(row_bytes)});
  }
  if (most_keys >= hopper::kLeastSearchedKeys) {
    constexpr int64_t kWords = sizeof(KeyRange) / sizeof(int32_t);
    mask_ranges_ = builder.Temporary(
        DataType::kInt32, {heads, CeilDiv(builder.Largest(rows), hopper::kWarpRows), kWords});
  }
}

cudaError_t HopperPrefill::Launch(const AttentionParams& params, const StepContext& context,
                                  const hopper::Launch& launch) const {
  const hopper::MaskScratch scratch{.copy = context[mask_copy_].data,
                                    .ranges = static_cast<KeyRange*>(context[mask_ranges_].data)};
  return hopper::LaunchPrefill(params, scratch, launch);
}

absl::Status HopperPrefillSupports(const Operation& operation, const VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  ABSL_RETURN_IF_ERROR(problem.CheckDeviceAndSize(builder.device()));
  if (problem.attention.has_page_table() &&
      !problem.k.dim(kVectorAxes.row).IsMultipleOf(hopper::kPageSizeMultiple)) {
    return Decline("it needs a page size that is a multiple of ", hopper::kPageSizeMultiple);
  }
  if (IsOcpFp8(problem.k_type) && !HasPlainScores(problem) &&
      problem.widest_head_dim() > hopper::kMaxGeneralFp8CacheHeadDim) {
    return Decline("with an FP8 cache it takes softcap, ALiBi, a mask or dropout only up to ",
                   "head_dim ", hopper::kMaxGeneralFp8CacheHeadDim);
  }
  return problem.CheckHalfTypes();
}

absl::Status LowerHopperPrefill(const Operation& operation, VariantBuilder& builder) {
  return Lower(operation, HopperAttentionProblem(operation, builder).HalfNeeds(), builder);
}

absl::Status HopperFp8Supports(const Operation& operation, const VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  if (problem.q_type != DataType::kFp8E4M3) return Decline();
  ABSL_RETURN_IF_ERROR(problem.CheckDeviceAndSize(builder.device()));
  if (problem.k_type != problem.q_type || problem.v_type != problem.q_type ||
      !IsHalf(problem.o_type)) {
    return problem.DeclineTypes("fp8_e4m3 with a 16-bit o");
  }
  if (problem.rows_per_kv_head() <= hopper::kDecodeTileRows) {
    return Decline("a KV head has ", problem.rows_per_kv_head(), " query rows, and widening v ",
                   "pays only for more than ", hopper::kDecodeTileRows);
  }
  if (problem.attention.has_page_table()) return Decline("it takes no paged keys");
  if (!HasPlainScores(problem)) return Decline("it takes no softcap, ALiBi, mask or dropout");
  return absl::OkStatus();
}

absl::Status LowerHopperFp8(const Operation& operation, VariantBuilder& builder) {
  builder.Note("multiplies q and k in fp8_e4m3, whose sums keep 14 bits");
  AttentionOperands::Needs needs = kHopperAttentionNeeds;
  needs.v_type = DataType::kFloat16;
  return Lower(operation, needs, builder);
}

}  // namespace kernelwire::cuda
