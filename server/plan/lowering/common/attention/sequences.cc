#include "server/plan/lowering/common/attention/sequences.h"

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "absl/status/status_macros.h"
#include "kernels/cpu/attention/attention.h"
#include "kernels/cuda/attention/attention.h"
#include "server/plan/lowering/common/attention/axes.h"
#include "server/plan/lowering/cuda/launch_status.h"

namespace kernelwire {
namespace {

int32_t Size(const StepContext& context, const Dim& dim) {
  return static_cast<int32_t>(context.Evaluate(dim));
}

IndexVector AsIndexVector(const TensorRef& tensor) {
  return {.data = tensor.data, .type = tensor.type, .stride = kPerHeadAxes.Of(tensor).head_stride};
}

// The lengths that a mask covers along `axis`, up to `limit`.
int32_t Covered(const TensorRef& mask, int axis, int32_t limit) {
  const int64_t size = AttentionAxes::Size(mask, axis);
  return size == 1 ? limit : static_cast<int32_t>(std::min<int64_t>(size, limit));
}

}  // namespace

absl::StatusOr<AttentionSequences> AttentionSequences::Prepare(const v1::Attention& attention,
                                                               bool kernel_checks,
                                                               VariantBuilder& builder) {
  const Value& q = builder.value(attention.q());
  const Value& k = builder.value(attention.k());
  AttentionSequences self;
  self.batch_ = q.ragged ? builder.value(q.ragged->offsets).dim(0) - 1 : q.dim(0);
  self.q_rows_ = q.dim(kVectorAxes.row);
  self.kv_rows_ = self.max_kv_len_ = k.dim(kVectorAxes.row);
  self.top_left_ = attention.alignment() == v1::QUERY_ALIGNMENT_TOP_LEFT;
  self.q_ = RaggedLayoutOf(q);
  self.k_ = RaggedLayoutOf(k);
  self.v_ = RaggedLayoutOf(builder.value(attention.v()));
  self.o_ = RaggedLayoutOf(builder.value(attention.o()));
  self.q_lens_ = Optional(attention.has_q_lens(), attention.q_lens());
  self.kv_lens_ = Optional(attention.has_kv_lens(), attention.kv_lens());
  self.q_offset_ = Optional(attention.has_q_offset(), attention.q_offset());
  self.mask_ = Optional(attention.has_mask(), attention.mask());
  if (attention.has_page_table()) {
    const auto table = static_cast<ValueId>(attention.page_table());
    ABSL_ASSIGN_OR_RETURN(self.page_table_,
                          builder.Contiguous(table, DataType::kInt32, "page_table"));
    self.pages_ = k.dim(0);
    self.max_pages_ = builder.value(table).dim(-1);
    self.max_kv_len_ = self.max_pages_ * self.kv_rows_;
  }

  const bool depends_on_data =
      self.q_ || self.k_ || self.q_lens_ || self.kv_lens_ || self.q_offset_;
  if (!depends_on_data || kernel_checks) return self;

  constexpr int64_t kWords = sizeof(Sequence) / sizeof(int32_t);
  self.checked_ = builder.Temporary(DataType::kInt32, {self.batch_, kWords});
  builder.Emit([self, device = builder.device().kind](const StepContext& context) {
    const SequenceCheck check = self.ResolveCheck(context);
    if (device == DeviceKind::kCuda) {
      context.AnnounceLaunch();
      return cuda::LaunchStatus(
          cuda::LaunchSequenceCheck(check, context.launch_context().cuda_stream));
    }
    cpu::CheckSequences(check);
    return absl::OkStatus();
  });
  return self;
}

void AttentionSequences::Resolve(const StepContext& context, AttentionParams& params) const {
  params.batch = Size(context, batch_);
  params.q_rows = Size(context, q_rows_);
  params.kv_rows = Size(context, kv_rows_);
  params.max_kv_len = Size(context, max_kv_len_);
  params.ragged_q = q_.has_value();
  params.page_table = static_cast<const int32_t*>(context[page_table_].data);
  params.max_pages = Size(context, max_pages_);
  params.pages = Size(context, pages_);
  // Without a sequence or a page, k and v have no row that a kernel may fetch ahead.
  if (params.batch == 0 || params.max_kv_len == 0) params.kv_rows = params.max_kv_len = 0;
  if (params.batch == 0) {
    // A ragged o may have rows though the batch is empty. One empty sequence gets them written.
    params.batch = 1;
    params.ragged_q = false;
    params.uniform = {.q_rows = params.q_rows};
  } else if (checked_) {
    params.sequences = static_cast<const Sequence*>(context[checked_].data);
  } else {
    params.uniform = {.q_len = params.q_rows,
                      .q_rows = params.q_rows,
                      .kv_len = params.kv_rows,
                      .q_position = top_left_ ? 0 : params.kv_rows - params.q_rows};
  }
}

std::optional<AttentionSequences::RaggedLayout> AttentionSequences::RaggedLayoutOf(
    const Value& value) {
  if (!value.ragged) return std::nullopt;
  return RaggedLayout{.offsets = value.ragged->offsets,
                      .multiplier = value.ragged->multiplier,
                      .row_stride = value.stride(0),
                      .rows = value.dim(0)};
}

RaggedRows AttentionSequences::Resolve(const StepContext& context,
                                       const std::optional<RaggedLayout>& layout) {
  if (!layout) return {};
  const int64_t row_elements = std::max<int64_t>(context.Evaluate(layout->row_stride), 1);
  const int64_t common = std::gcd(row_elements, layout->multiplier);
  return {.offsets = AsIndexVector(context[layout->offsets]),
          .offset_step = row_elements / common,
          .row_step = layout->multiplier / common,
          .rows = Size(context, layout->rows)};
}

SequenceCheck AttentionSequences::ResolveCheck(const StepContext& context) const {
  const TensorRef mask = context[mask_];
  return {.batch = Size(context, batch_),
          .q_rows = Size(context, q_rows_),
          .max_q_len = Covered(mask, kScoreAxes.row, Size(context, q_rows_)),
          .max_kv_len = Covered(mask, kScoreAxes.last, Size(context, max_kv_len_)),
          .top_left = top_left_,
          .q_lens = AsIndexVector(context[q_lens_]),
          .kv_lens = AsIndexVector(context[kv_lens_]),
          .q_offset = AsIndexVector(context[q_offset_]),
          .q = Resolve(context, q_),
          .o = Resolve(context, o_),
          .k = Resolve(context, k_),
          .v = Resolve(context, v_),
          .page_table = static_cast<const int32_t*>(context[page_table_].data),
          .max_pages = Size(context, max_pages_),
          .pages = Size(context, pages_),
          .page_size = Size(context, kv_rows_),
          .faults = context.faults(),
          .sequences = static_cast<Sequence*>(context[checked_].data)};
}

}  // namespace kernelwire
