// The half of LinearOperands that runs in each call.

#include <cstddef>
#include <cstdint>

#include "server/plan/lowering/cuda/hopper/linear_operands.h"

namespace kernelwire::cuda {
namespace {

// A step's own sink names its matmul.
FaultSink FaultsOf(NodeId node, const StepContext& context) {
  return {.fault = context.faults().fault, .node = node};
}

}  // namespace

hopper::Rows LinearOperands::Table::AsRows(const StepContext& context) const {
  const TensorRef tensor = context[id];
  return {.data = tensor.data, .type = tensor.type, .stride = context.Evaluate(outer_stride)};
}

hopper::BlockTable LinearOperands::Table::AsBlocks(const StepContext& context) const {
  const TensorRef tensor = context[id];
  return {.data = tensor.data,
          .type = tensor.type,
          .column_stride = context.Evaluate(outer_stride),
          .block_stride = context.Evaluate(inner_stride),
          .column_shift = column_shift};
}

hopper::TokenTable LinearOperands::Table::AsTokens(const StepContext& context) const {
  return {.data = static_cast<const int32_t*>(context[id].data),
          .sequence_stride = context.Evaluate(outer_stride),
          .token_stride = context.Evaluate(inner_stride)};
}

hopper::Weights LinearOperands::Weights::Bind(const StepContext& context) const {
  return {.values = context[values.id].data,
          .column_stride = context.Evaluate(values.outer_stride),
          .scale = scale.AsBlocks(context),
          .zero_point = zero_point.AsBlocks(context),
          .bias = bias.AsRows(context)};
}

hopper::Rotation LinearOperands::Rotation::Bind(const StepContext& context) const {
  const TensorRef table = context[cos.id];
  return {.heads = heads,
          .y = y.AsRows(context),
          .cos = cos.AsRows(context),
          .sin = sin.AsRows(context),
          .positions = positions.AsTokens(context),
          .table_rows = static_cast<int32_t>(table.dim(0)),
          .pairs = static_cast<int32_t>(table.dim(1)),
          .interleaved = interleaved,
          .faults = FaultsOf(node, context)};
}

// Validation has bounded a sequence's capacity and the number of pages by 32 bits.
hopper::CacheWrite LinearOperands::Append::Bind(const StepContext& context) const {
  const TensorRef slots = context[cache];
  const int64_t pages_per_sequence = page_table.id ? context[page_table.id].dim(1) : 1;
  return {.heads = heads,
          .rotated = rotated,
          .cache = {.data = slots.data, .type = slots.type, .stride = slots.stride(1)},
          .outer_stride = slots.stride(0),
          .starts = starts.AsTokens(context),
          .page_table = page_table.AsTokens(context),
          .capacity = static_cast<int32_t>(slots.dim(1) * pages_per_sequence),
          .pages = static_cast<int32_t>(slots.dim(0)),
          .page_size = static_cast<int32_t>(slots.dim(1)),
          .faults = FaultsOf(node, context)};
}

hopper::Linear LinearOperands::Bind(const StepContext& context) const {
  hopper::Linear linear = fixed_;
  linear.rows = context.Evaluate(rows_);
  linear.a = a_.AsRows(context);
  linear.norm.scale = context[norm_scale_.id].data;
  linear.norm.bias = context[norm_bias_.id].data;
  linear.weights = weights_.Bind(context);
  linear.up = up_.Bind(context);
  linear.residual = residual_.AsRows(context);
  linear.c = c_.AsRows(context);
  linear.tokens = static_cast<int32_t>(context.Evaluate(tokens_));
  if (rotation_) linear.rotation = rotation_->Bind(context);
  for (size_t i = 0; i < appends_.size(); ++i) linear.appends[i] = appends_[i].Bind(context);
  return linear;
}

}  // namespace kernelwire::cuda
