#include "kernels/cpu/attention/attention.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "server/plan/lowering/common/attention/merge.h"
#include "server/plan/lowering/common/attention/operands.h"
#include "server/plan/lowering/common/attention/problem.h"
#include "server/plan/lowering/cpu/lowerings.h"

namespace kernelwire::cpu {
namespace {

absl::Status MathSupports(const Operation& operation, const VariantBuilder& /*builder*/) {
  const absl::Status allowed = CheckAllowed(operation, v1::ATTENTION_BACKEND_MATH);
  if (allowed.ok()) return absl::OkStatus();
  return Decline(allowed.message(), ", and the other back ends need a GPU");
}

absl::Status LowerMath(const Operation& operation, VariantBuilder& builder) {
  const AttentionProblem problem = AttentionProblem::Of(operation, builder);
  const auto tiling = AttentionTiling::For(problem.rows_per_kv_head(), problem.keys,
                                           problem.head_dim, problem.v_head_dim);
  const double tiles = static_cast<double>(problem.batch * problem.kv_heads) *
                       static_cast<double>(CeilDiv(problem.rows_per_kv_head(), tiling.queries));
  const auto threads =
      static_cast<int64_t>(std::clamp<double>(tiles, 1, builder.device().processors));
  const ValueId scratch =
      builder.Temporary(problem.in_float64 ? DataType::kFloat64 : DataType::kFloat32,
                        {threads, tiling.scratch_elements()});
  const auto attend = problem.in_float64 ? MathAttention<double> : MathAttention<float>;
  return LowerAttentionStep(
      operation, {}, builder,
      [attend, tiling, scratch](const AttentionOperands& operands, const StepContext& context) {
        attend(operands.Resolve(context), tiling, context[scratch],
               *context.launch_context().workers);
        return absl::OkStatus();
      });
}

absl::Status LowerMerge(const Operation& operation, VariantBuilder& builder) {
  return LowerMergeAttention(operation, builder,
                             [](const MergeParams& params, const LaunchContext& launch_context) {
                               MergeAttention(params, *launch_context.workers);
                               return absl::OkStatus();
                             });
}

constexpr std::array<Lowering, 2> kLowerings = {{
    {v1::Node::kAttention, "math", MathSupports, LowerMath},
    {v1::Node::kMergeAttention, "merge_attention", nullptr, LowerMerge},
}};

}  // namespace

Lowerings AttentionLowerings() { return kLowerings; }

}  // namespace kernelwire::cpu
