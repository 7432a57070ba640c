#include "server/plan/lowering/cuda/hopper/attention_prefill.h"

#include <algorithm>
#include <cstdint>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/hopper/attention.h"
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

absl::Status CheckDeviceAndPages(const HopperAttentionProblem& problem, const DeviceInfo& device) {
  ABSL_RETURN_IF_ERROR(problem.CheckDeviceAndSize(device));
  if (problem.attention.has_page_table() &&
      !problem.k.dim(kVectorAxes.row).IsMultipleOf(hopper::kPageSizeMultiple)) {
    return Decline("it needs a page size that is a multiple of ", hopper::kPageSizeMultiple);
  }
  return absl::OkStatus();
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
  ABSL_RETURN_IF_ERROR(CheckDeviceAndPages(problem, builder.device()));
  if (!IsHalf(problem.q_type) || problem.o_type != problem.q_type ||
      problem.v_type != problem.k_type ||
      (problem.k_type != problem.q_type && !IsOcpFp8(problem.k_type))) {
    return problem.DeclineTypes("one 16-bit type, or k and v of one FP8 type");
  }
  if (!IsOcpFp8(problem.k_type)) return absl::OkStatus();
  if (!HasPlainScores(problem) && problem.widest_head_dim() > hopper::kMaxGeneralFp8CacheHeadDim) {
    return Decline("with an FP8 cache it takes softcap, ALiBi, a mask or dropout only up to ",
                   "head_dim ", hopper::kMaxGeneralFp8CacheHeadDim);
  }
  return problem.CheckFp8CacheRows();
}

absl::Status LowerHopperPrefill(const Operation& operation, VariantBuilder& builder) {
  const HopperPrefill prefill(HopperAttentionProblem(operation, builder), builder);
  return LowerHopperAttention(operation, kHopperAttentionNeeds, builder,
                              [prefill](auto& operands, auto& context, auto launch) {
                                return prefill.Launch(operands.Resolve(context), context, launch);
                              });
}

absl::Status HopperFp8Supports(const Operation& operation, const VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  ABSL_RETURN_IF_ERROR(CheckDeviceAndPages(problem, builder.device()));
  if (problem.q_type != DataType::kFp8E4M3 || problem.k_type != problem.q_type ||
      problem.v_type != problem.q_type || !IsHalf(problem.o_type)) {
    return problem.DeclineTypes("fp8_e4m3 with a 16-bit o");
  }
  if (problem.rows_per_kv_head() <= hopper::kDecodeTileRows) {
    return Decline("a KV head has ", problem.rows_per_kv_head(), " query rows, and multiplying ",
                   "in FP8 pays only for more than ", hopper::kDecodeTileRows);
  }
  if (!HasPlainScores(problem)) return Decline("it takes no softcap, ALiBi, mask or dropout");
  return absl::OkStatus();
}

absl::Status LowerHopperFp8(const Operation& operation, VariantBuilder& builder) {
  builder.Note("multiplies q and k in fp8_e4m3, whose sums keep 14 bits");
  return LowerHopperPrefill(operation, builder);
}

}  // namespace kernelwire::cuda
