#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "kernels/common/attention/params.h"
#include "server/plan/lowering/common/attention/sequences.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// The values of one attention operation, in the form that every attention kernel takes.
class AttentionOperands {
 public:
  // What a kernel needs of q, k, v and o. Operands that fall short go through temporaries.
  struct Needs {
    // Rows with stride 1 that start on multiples of this many bytes, and whose head_dim is padded
    // with zeros to fill such multiples. 0 takes any strides. An operand that is narrower than q,
    // such as an FP8 cache, is padded and aligned to as many elements as q is.
    int64_t row_alignment_bytes = 0;
    // No stride of 0 in a dimension of q, k or v that is larger than 1.
    bool distinct_rows = false;
    // If set, q has this type, and o has this type or float32.
    DataType q_type = DataType::kUnset;
    // If set, v has this type.
    DataType v_type = DataType::kUnset;
    // The kernel validates lengths and pages itself, from ResolveCheck, so no step does so first.
    // It ignores the params' sequences.
    bool checks_sequences = false;
  };

  // Adds the steps that come before the kernel: copies, the check of lengths, offsets and pages,
  // and filling the softmax with zeros.
  static absl::StatusOr<AttentionOperands> Prepare(const Operation& operation, const Needs& needs,
                                                   VariantBuilder& builder);
  // Adds the steps that come after it, if it wrote to temporaries.
  absl::Status Finish(VariantBuilder& builder) const;

  // A dimension of size 1 has a stride of 0.
  AttentionParams Resolve(const StepContext& context) const;
  SequenceCheck ResolveCheck(const StepContext& context) const {
    return sequences_.ResolveCheck(context);
  }

 private:
  AttentionSequences sequences_;
  AttentionParams attributes_;  // Only what no call changes.

  ValueId q_ = 0, k_ = 0, v_ = 0, o_ = 0;
  std::optional<ValueId> lse_, softmax_, mask_, alibi_slopes_, sinks_, k_scale_, v_scale_;
  std::optional<ValueId> dropout_seed_, dropout_offset_;
  std::vector<std::pair<ValueId, ValueId>> final_copies_;  // From and to.
};

// Lowers `operation` to one call of `absl::Status launch(const AttentionOperands&, const
// StepContext&)`, and the steps around it.
template <typename Launch>
absl::Status LowerAttentionStep(const Operation& operation, const AttentionOperands::Needs& needs,
                                VariantBuilder& builder, Launch launch) {
  ABSL_ASSIGN_OR_RETURN(const AttentionOperands operands,
                        AttentionOperands::Prepare(operation, needs, builder));
  builder.Emit(
      [operands, launch](const StepContext& context) { return launch(operands, context); });
  return operands.Finish(builder);
}

// The same with `absl::Status launch(const AttentionParams&, const LaunchContext&)`.
template <typename Launch>
absl::Status LowerAttention(const Operation& operation, const AttentionOperands::Needs& needs,
                            VariantBuilder& builder, Launch launch) {
  return LowerAttentionStep(
      operation, needs, builder,
      [launch](const AttentionOperands& operands, const StepContext& context) {
        return launch(operands.Resolve(context), context.launch_context());
      });
}

}  // namespace kernelwire
