#include <cstdint>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/hopper/decode/launch.h"
#include "server/plan/lowering/cuda/hopper/attention.h"
#include "server/plan/lowering/cuda/hopper/attention_problem.h"

namespace kernelwire::cuda {
namespace {

// On a long cache, splitting the keys repays reading them from L2 again for each tile of rows.
constexpr int64_t kLongCache = 1024;
constexpr int64_t kMaxDecodeQueries = 64;
constexpr int64_t kMaxDecodeRows = 8 * hopper::kDecodeTileRows;

absl::Status CheckFp8Cache(const HopperAttentionProblem& problem) {
  if (problem.widest_head_dim() > hopper::kMaxFp8CacheHeadDim) {
    return Decline("it takes an FP8 cache only up to head_dim ", hopper::kMaxFp8CacheHeadDim);
  }
  return problem.CheckFp8CacheRows();
}

}  // namespace

absl::Status HopperDecodeSupports(const Operation& operation, const VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  ABSL_RETURN_IF_ERROR(problem.CheckDeviceAndSize(builder.device()));
  const int64_t most_rows = problem.q_rows <= kMaxDecodeQueries && problem.keys >= kLongCache
                                ? kMaxDecodeRows
                                : hopper::kDecodeTileRows;
  if (problem.rows_per_kv_head() > most_rows) {
    return Decline("a KV head has ", problem.rows_per_kv_head(), " query rows, and it takes ",
                   most_rows);
  }
  if (problem.q.ragged || problem.k.ragged) return Decline("it takes no ragged operand");
  if (problem.drops()) return Decline("it takes no dropout");
  if (!IsHalf(problem.q_type) || problem.o_type != problem.q_type ||
      problem.v_type != problem.k_type ||
      (problem.k_type != problem.q_type && !IsOcpFp8(problem.k_type))) {
    return problem.DeclineTypes("one 16-bit type, or k and v of one FP8 type");
  }
  return IsOcpFp8(problem.k_type) ? CheckFp8Cache(problem) : absl::OkStatus();
}

absl::Status LowerHopperDecode(const Operation& operation, VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  const ValueId scratch = builder.Temporary(
      DataType::kFloat32,
      {hopper::DecodeScratchFloats(problem.rows_per_kv_head(), problem.widest_head_dim(),
                                   builder.device().processors)});
  AttentionOperands::Needs needs = kHopperAttentionNeeds;
  needs.checks_sequences = true;
  return LowerHopperAttention(
      operation, needs, builder, [scratch](auto& operands, auto& context, auto launch) {
        return hopper::LaunchDecode(operands.Resolve(context), operands.ResolveCheck(context),
                                    static_cast<float*>(context[scratch].data), launch);
      });
}

}  // namespace kernelwire::cuda
