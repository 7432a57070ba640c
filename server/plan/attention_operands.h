#pragma once

#include "absl/status/statusor.h"
#include "kernels/attention.h"
#include "server/plan/lowering.h"

namespace kernelwire {

// The values of one attention operation, in the form that every attention kernel takes.
class AttentionOperands {
 public:
  // What a kernel needs of q, k, v and o. Operands that fall short go through temporaries.
  struct Needs {
    // Rows with stride 1 that start on multiples of this many bytes, and whose head_dim is padded
    // with zeros to fill such multiples. 0 takes any strides.
    int64_t row_alignment_bytes = 0;
    // No stride of 0 in a dimension of q, k or v that is larger than 1.
    bool distinct_rows = false;
  };

  // Adds the steps that come before the kernel: copies, and the check of lengths, offsets and
  // pages.
  static absl::StatusOr<AttentionOperands> Prepare(const Operation& operation, const Needs& needs,
                                                   VariantBuilder& builder);
  // Adds the steps that come after it, if it wrote to temporaries.
  absl::Status Finish(VariantBuilder& builder) const;

  AttentionParams Resolve(const StepContext& context) const;
};

}  // namespace kernelwire
