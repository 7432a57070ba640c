#pragma once

// What the lowerings of the Hopper attention kernels share.

#include <algorithm>
#include <string_view>

#include "absl/status/status.h"
#include "kernels/cuda/hopper/launch.h"
#include "server/plan/lowering/common/attention/operands.h"
#include "server/plan/lowering/common/attention/problem.h"
#include "server/plan/lowering/cuda/hopper/launch.h"
#include "server/plan/lowering/cuda/launch_status.h"

namespace kernelwire::cuda {

inline constexpr AttentionOperands::Needs kHopperAttentionNeeds{
    .row_alignment_bytes = hopper::kRowAlignmentBytes, .distinct_rows = true};

// With the operands, whose layouts these kernels care about.
struct HopperAttentionProblem : AttentionProblem {
  HopperAttentionProblem(const Operation& operation, const VariantBuilder& builder)
      : AttentionProblem(Of(operation, builder)),
        attention(operation.node.attention()),
        q(builder.value(attention.q())),
        k(builder.value(attention.k())),
        v(builder.value(attention.v())) {}

  int widest_head_dim() const { return static_cast<int>(std::max(head_dim, v_head_dim)); }
  bool drops() const { return attention.training() && attention.dropout() > 0; }
  int64_t mean_queries() const {
    return q.ragged ? CeilDiv(q_rows, std::max<int64_t>(batch, 1)) : q_rows;
  }
  int64_t mean_rows() const { return mean_queries() * (heads / kv_heads); }
  int64_t mean_keys() const { return k.ragged ? CeilDiv(keys, std::max<int64_t>(batch, 1)) : keys; }

  // What every one of the kernels needs.
  absl::Status CheckDeviceAndSize(const DeviceInfo& device) const;
  // For the kernels that multiply in o's 16-bit type, and what those need of their operands.
  absl::Status CheckHalfTypes() const;
  // Whether TMA can read an FP8 cache where it is.
  absl::Status CheckFp8CacheRows() const;
  AttentionOperands::Needs HalfNeeds() const;
  absl::Status DeclineTypes(std::string_view taken) const;

  const v1::Attention& attention;
  const Value& q;
  const Value& k;
  const Value& v;
};

// Adds the step `cudaError_t launch(operands, context, hopper::Launch)`, and those around it.
template <typename Launcher>
absl::Status LowerHopperAttention(const Operation& operation, const AttentionOperands::Needs& needs,
                                  VariantBuilder& builder, Launcher launch) {
  return LowerAttentionStep(
      operation, needs, builder,
      [launch, where = HopperLaunch(builder.device())](auto& operands, auto& context) {
        return LaunchStatus(launch(operands, context, where.In(context)));
      });
}

}  // namespace kernelwire::cuda
