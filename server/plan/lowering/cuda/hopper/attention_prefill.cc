#include "server/plan/lowering/cuda/hopper/attention_prefill.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/hopper/prefill/prefill.h"
#include "server/plan/lowering/common/attention/axes.h"
#include "server/plan/lowering/cuda/hopper/attention.h"

namespace kernelwire::cuda {
namespace {

// The most scratch for a gathered cache.
constexpr int64_t kMostGatheredBytes = 256 << 20;
// Where a prompt may as well be left in place, the scratch has so many keys for each query.
constexpr int64_t kGatheredKeysPerQuery = 16;

bool HasPlainScores(const HopperAttentionProblem& problem) {
  const v1::Attention& attention = problem.attention;
  return !attention.has_softcap() && !attention.has_alibi_slopes() && !attention.has_mask() &&
         !problem.drops();
}

// Whether lengths or offsets are tensor data.
bool HasSequencesToCheck(const HopperAttentionProblem& problem) {
  const v1::Attention& attention = problem.attention;
  return problem.q.ragged || problem.k.ragged || attention.has_q_lens() ||
         attention.has_kv_lens() || attention.has_q_offset();
}

// Whether the kernel can read k and v where they are.
absl::Status CheckCacheInPlace(const HopperAttentionProblem& problem) {
  if (problem.attention.has_page_table() &&
      !problem.k.dim(kVectorAxes.row).IsMultipleOf(hopper::kPageSizeMultiple)) {
    return Decline("it needs a page size that is a multiple of ", hopper::kPageSizeMultiple);
  }
  return problem.CheckFp8CacheRows();
}

int64_t GatheredRowBytes(const HopperAttentionProblem& problem) {
  const auto bytes = [&](int64_t columns) {
    return RoundUp(2 * columns, hopper::kRowAlignmentBytes);
  };
  return problem.kv_heads * (bytes(problem.head_dim) + bytes(problem.v_head_dim));
}

// The keys that the scratch of a gathered cache has room for. 0 if there is to be none.
int64_t GatheredRows(const HopperAttentionProblem& problem) {
  const int64_t all =
      std::max<int64_t>(problem.batch, 1) * (problem.mean_keys() + hopper::kGatherPaddingRows);
  const int64_t most = kMostGatheredBytes / GatheredRowBytes(problem);
  const int64_t query_rows = problem.rows_per_kv_head();
  if (!CheckCacheInPlace(problem).ok()) {
    return all <= most && query_rows > hopper::kDecodeTileRows ? all : 0;
  }
  if (!IsOcpFp8(problem.k_type) ||
      !hopper::PaysToWidenOnce(query_rows, problem.mean_keys(), !HasPlainScores(problem))) {
    return 0;
  }
  if (!problem.q.ragged) return all <= most ? all : 0;
  return std::min({all, most, kGatheredKeysPerQuery * problem.q_rows});
}

absl::Status Lower(const Operation& operation, AttentionOperands::Needs needs,
                   VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  const HopperPrefill prefill(problem, /*multiplies_fp8=*/needs.q_type == DataType::kUnset,
                              builder);
  std::optional<ValueId> sequences;
  if (HasSequencesToCheck(problem)) {
    needs.checks_sequences = true;
    constexpr int64_t kWords = sizeof(Sequence) / sizeof(int32_t);
    sequences = builder.Temporary(DataType::kInt32, {problem.batch, kWords});
  }
  return LowerHopperAttention(
      operation, needs, builder,
      [prefill, sequences](auto& operands, auto& context, hopper::Launch launch) {
        AttentionParams params = operands.Resolve(context);
        SequenceCheck check = sequences ? operands.ResolveCheck(context) : SequenceCheck{};
        if (check.batch > 0) {
          params.sequences = check.sequences = static_cast<Sequence*>(context[sequences].data);
        }
        return prefill.Launch(params, check, context, launch);
      });
}

}  // namespace

HopperPrefill::HopperPrefill(const HopperAttentionProblem& problem, bool multiplies_fp8,
                             VariantBuilder& builder) {
  if (!multiplies_fp8 && GatheredRows(problem) > 0) ReserveForCache(problem, builder);
  if (problem.attention.has_mask()) ReserveForMask(problem, builder);
  const int64_t rows = problem.q_rows * problem.heads * (problem.q.ragged ? 1 : problem.batch);
  partial_rows_ = hopper::UsefulPartialRows(rows, problem.keys, builder.device().processors);
  if (partial_rows_ > 0) {
    const int64_t row_bytes = hopper::PartialRowBytes(RoundUp(problem.v_head_dim, 16));
    partials_ = builder.Temporary(DataType::kUint8, {partial_rows_, row_bytes});
  }
}

bool HopperPrefill::ReadsInPlace(const HopperAttentionProblem& problem) {
  return CheckCacheInPlace(problem).ok();
}

void HopperPrefill::ReserveForCache(const HopperAttentionProblem& problem,
                                    VariantBuilder& builder) {
  builder.Note(absl::StrCat("gathers the prompts' keys and values into rows of ", problem.o_type));
  must_gather_ = !ReadsInPlace(problem);
  gathered_rows_ = static_cast<int32_t>(GatheredRows(problem));
  gathered_ =
      builder.Temporary(DataType::kUint8, {int64_t{gathered_rows_}, GatheredRowBytes(problem)});
  gathered_sequences_ = builder.Temporary(
      DataType::kUint8, {2 * std::max<int64_t>(problem.batch, 1), int64_t{sizeof(Sequence)}});
}

void HopperPrefill::ReserveForMask(const HopperAttentionProblem& problem, VariantBuilder& builder) {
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

cudaError_t HopperPrefill::Launch(const AttentionParams& params, const SequenceCheck& check,
                                  const StepContext& context, const hopper::Launch& launch) const {
  const hopper::PrefillScratch scratch{
      .cache = {.data = context[gathered_].data,
                .rows = gathered_rows_,
                .sequences = static_cast<Sequence*>(context[gathered_sequences_].data),
                .is_required = must_gather_},
      .mask = {.copy = context[mask_copy_].data,
               .ranges = static_cast<KeyRange*>(context[mask_ranges_].data)},
      .split = {.data = context[partials_].data, .rows = partial_rows_}};
  return hopper::LaunchPrefill(params, check, scratch, launch);
}

absl::Status HopperPrefillSupports(const Operation& operation, const VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  ABSL_RETURN_IF_ERROR(problem.CheckDeviceAndSize(builder.device()));
  ABSL_RETURN_IF_ERROR(problem.CheckHalfTypes());
  return GatheredRows(problem) > 0 ? absl::OkStatus() : CheckCacheInPlace(problem);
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
  // The 16-bit kernel would widen q, k and v of short sequences, in two launches.
  const bool is_short = hopper::PaysToWidenOnce(0, problem.mean_keys(), /*general=*/false) &&
                        problem.CheckFp8CacheRows().ok();
  if (problem.rows_per_kv_head() <= hopper::kDecodeTileRows && !is_short) {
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
