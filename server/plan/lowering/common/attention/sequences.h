#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// How one attention operation's rows and keys divide into sequences.
class AttentionSequences {
 public:
  // If lengths, offsets or page tables come from tensors, adds a step that validates them, unless
  // the kernel does so itself.
  static absl::StatusOr<AttentionSequences> Prepare(const v1::Attention& attention,
                                                    bool kernel_checks, VariantBuilder& builder);

  // Sets the batch, the rows and lengths, the sequences and the pages of `params`.
  void Resolve(const StepContext& context, AttentionParams& params) const;
  SequenceCheck ResolveCheck(const StepContext& context) const;

 private:
  // A ragged operand, as the graph laid it out.
  struct RaggedLayout {
    ValueId offsets = 0;
    int64_t multiplier = 1;
    Dim row_stride;
    Dim rows;
  };

  static std::optional<RaggedLayout> RaggedLayoutOf(const Value& value);
  static RaggedRows Resolve(const StepContext& context, const std::optional<RaggedLayout>& layout);

  Dim batch_, q_rows_, kv_rows_, max_kv_len_, max_pages_, pages_;
  bool top_left_ = false;
  std::optional<RaggedLayout> q_, k_, v_, o_;
  std::optional<ValueId> q_lens_, kv_lens_, q_offset_, page_table_, mask_;
  std::optional<ValueId> checked_;  // A Sequence per batch index.
};

}  // namespace kernelwire
