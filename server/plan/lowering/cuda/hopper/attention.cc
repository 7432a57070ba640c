#include "server/plan/lowering/cuda/hopper/attention.h"

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/hopper/attention.h"
#include "server/plan/lowering/common/attention/axes.h"
#include "server/plan/lowering/common/attention/operands.h"
#include "server/plan/lowering/common/attention/problem.h"
#include "server/plan/lowering/cuda/hopper/launch.h"
#include "server/plan/lowering/cuda/launch_status.h"

namespace kernelwire::cuda {
namespace {

constexpr AttentionOperands::Needs kNeeds{.row_alignment_bytes = hopper::kRowAlignmentBytes,
                                          .distinct_rows = true};

// On a long cache, splitting the keys repays reading them from L2 again for each tile of rows.
constexpr int64_t kLongCache = 1024;
constexpr int64_t kMaxDecodeQueries = 64;
constexpr int64_t kMaxDecodeRows = 8 * hopper::kDecodeTileRows;

// With the operands, whose layouts these kernels care about.
struct Problem : AttentionProblem {
  Problem(const Operation& operation, const VariantBuilder& builder)
      : AttentionProblem(Of(operation, builder)),
        attention(operation.node.attention()),
        q(builder.value(attention.q())),
        k(builder.value(attention.k())),
        v(builder.value(attention.v())) {}

  int widest_head_dim() const { return static_cast<int>(std::max(head_dim, v_head_dim)); }

  const v1::Attention& attention;
  const Value& q;
  const Value& k;
  const Value& v;
};

absl::Status CheckAnyKernel(const Problem& problem, const DeviceInfo& device) {
  if (device.compute_capability != hopper::kComputeCapability) {
    return Decline("the GPU is sm_", device.compute_capability, ", and it needs sm_90");
  }
  // The kernels number tiles and blocks, which have at least 32 rows, in 32 bits.
  constexpr int64_t kMost = 1 << 30;
  const int64_t q_blocks = problem.q_rows / 32 * (problem.q.ragged ? 1 : problem.batch);
  if (q_blocks + problem.batch > kMost / problem.heads) return Decline("it has too many queries");
  if (!problem.k.ragged && problem.batch > kMost / (problem.keys / 32 + 1)) {
    return Decline("it has too many keys");
  }
  return absl::OkStatus();
}

bool Drops(const v1::Attention& attention) {
  return attention.training() && attention.dropout() > 0;
}

absl::Status CheckPlainScores(const v1::Attention& attention) {
  if (attention.has_softcap() || attention.has_alibi_slopes() || attention.has_mask() ||
      Drops(attention)) {
    return Decline("it takes no softcap, ALiBi, mask or dropout");
  }
  return absl::OkStatus();
}

absl::Status DeclineTypes(const Problem& problem, std::string_view taken) {
  return Decline("q, k, v and o are ", problem.q_type, ", ", problem.k_type, ", ", problem.v_type,
                 " and ", problem.o_type, ", and it takes ", taken);
}

// Copying a cache would cost more than the kernel saves.
absl::Status CheckFp8Cache(const Problem& problem) {
  if (problem.widest_head_dim() > hopper::kMaxFp8CacheHeadDim) {
    return Decline("it takes an FP8 cache only up to head_dim ", hopper::kMaxFp8CacheHeadDim);
  }
  for (const Value* cache : {&problem.k, &problem.v}) {
    if (!cache->HasAlignedRows(hopper::kRowAlignmentBytes) ||
        !cache->dim(-1).IsMultipleOf(hopper::kRowAlignmentBytes)) {
      return Decline("it needs the rows of an FP8 cache aligned to, and a multiple of, ",
                     hopper::kRowAlignmentBytes, " bytes");
    }
  }
  return absl::OkStatus();
}

// Adds the step `cudaError_t launch(operands, context, hopper::Launch)`, and those around it.
template <typename Launcher>
absl::Status LowerWith(const Operation& operation, const AttentionOperands::Needs& needs,
                       VariantBuilder& builder, Launcher launch) {
  return LowerAttentionStep(
      operation, needs, builder,
      [launch, where = HopperLaunch(builder.device())](auto& operands, auto& context) {
        return LaunchStatus(launch(operands, context, where.In(context)));
      });
}

}  // namespace

absl::Status HopperDecodeSupports(const Operation& operation, const VariantBuilder& builder) {
  const Problem problem(operation, builder);
  ABSL_RETURN_IF_ERROR(CheckAnyKernel(problem, builder.device()));
  const int64_t most_rows = problem.q_rows <= kMaxDecodeQueries && problem.keys >= kLongCache
                                ? kMaxDecodeRows
                                : hopper::kDecodeTileRows;
  if (problem.rows_per_kv_head() > most_rows) {
    return Decline("a KV head has ", problem.rows_per_kv_head(), " query rows, and it takes ",
                   most_rows);
  }
  if (problem.q.ragged || problem.k.ragged) return Decline("it takes no ragged operand");
  if (Drops(problem.attention)) return Decline("it takes no dropout");
  if (!IsHalf(problem.q_type) || problem.o_type != problem.q_type ||
      problem.v_type != problem.k_type ||
      (problem.k_type != problem.q_type && !IsOcpFp8(problem.k_type))) {
    return DeclineTypes(problem, "one 16-bit type, or k and v of one FP8 type");
  }
  return IsOcpFp8(problem.k_type) ? CheckFp8Cache(problem) : absl::OkStatus();
}

absl::Status LowerHopperDecode(const Operation& operation, VariantBuilder& builder) {
  const Problem problem(operation, builder);
  const ValueId scratch = builder.Temporary(
      DataType::kFloat32,
      {hopper::DecodeScratchFloats(problem.rows_per_kv_head(), problem.widest_head_dim(),
                                   builder.device().processors)});
  AttentionOperands::Needs needs = kNeeds;
  needs.checks_sequences = true;
  return LowerWith(
      operation, needs, builder, [scratch](auto& operands, auto& context, auto launch) {
        return hopper::LaunchDecode(operands.Resolve(context), operands.ResolveCheck(context),
                                    static_cast<float*>(context[scratch].data), launch);
      });
}

absl::Status HopperPrefillSupports(const Operation& operation, const VariantBuilder& builder) {
  const Problem problem(operation, builder);
  ABSL_RETURN_IF_ERROR(CheckAnyKernel(problem, builder.device()));
  if (problem.attention.has_page_table() &&
      !problem.k.dim(kVectorAxes.row).IsMultipleOf(hopper::kPageSizeMultiple)) {
    return Decline("it needs a page size that is a multiple of ", hopper::kPageSizeMultiple);
  }
  if (!IsHalf(problem.q_type) || problem.k_type != problem.q_type ||
      problem.v_type != problem.q_type || problem.o_type != problem.q_type) {
    return DeclineTypes(problem, "all in float16 or all in bfloat16");
  }
  return absl::OkStatus();
}

absl::Status LowerHopperPrefill(const Operation& operation, VariantBuilder& builder) {
  const auto prefill = Problem(operation, builder).q_type == DataType::kFloat16
                           ? hopper::LaunchPrefill<DataType::kFloat16>
                           : hopper::LaunchPrefill<DataType::kBFloat16>;
  return LowerWith(operation, kNeeds, builder,
                   [prefill](auto& operands, auto& context, auto launch) {
                     return prefill(operands.Resolve(context), launch);
                   });
}

absl::Status HopperFp8Supports(const Operation& operation, const VariantBuilder& builder) {
  const Problem problem(operation, builder);
  ABSL_RETURN_IF_ERROR(CheckAnyKernel(problem, builder.device()));
  if (problem.q_type != DataType::kFp8E4M3 || problem.k_type != problem.q_type ||
      problem.v_type != problem.q_type || !IsHalf(problem.o_type)) {
    return DeclineTypes(problem, "fp8_e4m3 with a 16-bit o");
  }
  if (problem.rows_per_kv_head() <= hopper::kDecodeTileRows) {
    return Decline("a KV head has ", problem.rows_per_kv_head(), " query rows, and transposing v ",
                   "pays only for more than ", hopper::kDecodeTileRows);
  }
  if (problem.k.ragged || problem.attention.has_page_table()) {
    return Decline("it takes no ragged or paged keys");
  }
  return CheckPlainScores(problem.attention);
}

absl::Status LowerHopperFp8(const Operation& operation, VariantBuilder& builder) {
  const Problem problem(operation, builder);
  builder.Note("rounds the probabilities to fp8_e4m3, and reads a transposed copy of v");
  const ValueId transposed =
      builder.Temporary(problem.v_type, {std::max<int64_t>(problem.batch, 1), problem.kv_heads,
                                         RoundUp(problem.v_head_dim, hopper::kRowAlignmentBytes),
                                         hopper::TransposedKeys(problem.keys)});
  return LowerWith(operation, kNeeds, builder,
                   [transposed](auto& operands, auto& context, auto launch) {
                     return hopper::LaunchFp8Prefill(operands.Resolve(context),
                                                     context[transposed].data, launch);
                   });
}

}  // namespace kernelwire::cuda
