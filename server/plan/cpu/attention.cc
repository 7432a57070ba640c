#include "kernels/cpu/attention/attention.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "server/plan/attention_merge.h"
#include "server/plan/attention_operands.h"
#include "server/plan/attention_problem.h"
#include "server/plan/cpu/lowerings.h"

namespace kernelwire::cpu {
namespace {

absl::Status MathSupports(const Operation& operation, const VariantBuilder& /*builder*/) {
  const absl::Status allowed = CheckAllowed(operation, v1::ATTENTION_BACKEND_MATH);
  if (allowed.ok()) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrCat(allowed.message(), ", and the other back ends need a GPU"));
}

absl::Status LowerMath(const Operation& operation, VariantBuilder& builder) {
  const auto attend = AttentionProblem::Of(operation, builder).in_float64 ? MathAttention<double>
                                                                          : MathAttention<float>;
  return LowerAttention(operation, {}, builder,
                        [attend](const AttentionParams& params, const Stream& stream) {
                          attend(params, *stream.workers);
                          return absl::OkStatus();
                        });
}

absl::Status LowerMerge(const Operation& operation, VariantBuilder& builder) {
  return LowerMergeAttention(operation, builder,
                             [](const MergeParams& params, const Stream& stream) {
                               MergeAttention(params, *stream.workers);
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
