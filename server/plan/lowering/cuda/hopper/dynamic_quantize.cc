// Runs what FuseDynamicQuantization makes of a quantize and the nodes before it.

#include "kernels/cuda/elementwise/hopper/dynamic_quantize.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>

#include "absl/status/status_macros.h"
#include "base/element.h"
#include "server/plan/ir/strides.h"
#include "server/plan/lowering/cuda/hopper/launch.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

// The second input of a pointwise node.
float ConstantOf(const v1::Node& node, const VariantBuilder& builder) {
  const Value& constant = builder.value(node.pointwise().inputs(1));
  return Decode<float>(constant.type, constant.constant_code.value_or(0));
}

// Rows that the kernel can read.
struct InputRows {
  ValueId id = 0;
  Dim stride;
};

absl::StatusOr<InputRows> RowsOf(int64_t id, const VariantBuilder& builder) {
  const std::optional<Dim> stride = RowStride(builder.value(id));
  if (!stride || !builder.value(id).HasAlignedRows(hopper::kRowAlignmentBytes)) {
    return Decline("it needs contiguous, evenly spaced rows that start on a multiple of 16 bytes");
  }
  return InputRows{.id = static_cast<ValueId>(id), .stride = *stride};
}

struct QuantizeStep {
  absl::Status operator()(const StepContext& context) const {
    hopper::DynamicQuantization args = fixed;
    args.rows = context[y].volume() / args.length;
    args.x = context[x.id].data;
    args.x_stride = context.Evaluate(x.stride);
    args.norm_scale = context[norm_scale].data;
    if (up) {
      args.up = context[up->id].data;
      args.up_stride = context.Evaluate(up->stride);
    }
    args.y = context[y].data;
    args.scales = static_cast<float*>(context[scales].data);
    return LaunchStatus(hopper::LaunchDynamicQuantization(args, where.In(context)));
  }

  HopperLaunch where;
  hopper::DynamicQuantization fixed;
  InputRows x;
  std::optional<InputRows> up;
  std::optional<ValueId> norm_scale;
  ValueId y = 0;
  ValueId scales = 0;
};

absl::Status CheckShape(const v1::Quantize& quantize, const VariantBuilder& builder) {
  const Value& x = builder.value(quantize.x());
  const Value& y = builder.value(quantize.y());
  const Value& scales = builder.value(quantize.scale());
  if (!IsHalf(x.type) || y.type != DataType::kFp8E4M3 || scales.type != DataType::kFloat32) {
    return Decline("it takes float16 or bfloat16 to E4M3, with float32 scales");
  }
  const int64_t length = x.dim(-1).constant().value_or(0);
  if (length == 0 || length % hopper::kLeastQuantizedBlock != 0 ||
      length > hopper::kMaxQuantizedRowLength || builder.Largest(RowCount(x)) > INT32_MAX) {
    return Decline("it takes rows of a fixed length up to ", hopper::kMaxQuantizedRowLength,
                   ", in multiples of ", hopper::kLeastQuantizedBlock);
  }
  const int64_t block = quantize.block_size();
  if (block != length &&
      (!std::has_single_bit(static_cast<uint64_t>(block)) || length % block != 0 ||
       block < hopper::kLeastQuantizedBlock || block > hopper::kMaxQuantizedBlock)) {
    return Decline("it takes whole rows, or blocks of a power of two from ",
                   hopper::kLeastQuantizedBlock, " to ", hopper::kMaxQuantizedBlock);
  }
  if (!y.IsContiguous() || y.alignment_bytes < hopper::kLeastQuantizedBlock ||
      !scales.IsContiguous() || Volume(scales.dims) != RowCount(x) * (length / block)) {
    return Decline("it writes contiguous results, with y on a multiple of 8 bytes");
  }
  return absl::OkStatus();
}

absl::StatusOr<QuantizeStep> StepFor(const Operation& operation, const VariantBuilder& builder) {
  if (operation.chain.empty() ||
      builder.device().compute_capability != hopper::kComputeCapability) {
    return Decline("");
  }
  const v1::Quantize& quantize = operation.node.quantize();
  ABSL_RETURN_IF_ERROR(CheckShape(quantize, builder));
  const Value& x = builder.value(quantize.x());
  QuantizeStep step = {.where = HopperLaunch(builder.device()),
                       .fixed = {.type = x.type,
                                 .length = static_cast<int>(builder.Largest(x.dim(-1))),
                                 .block_size = static_cast<int>(quantize.block_size()),
                                 .limit = ConstantOf(operation.chain.front(), builder),
                                 .least_scale = ConstantOf(operation.chain.back(), builder),
                                 .activation = operation.epilogue},
                       .y = static_cast<ValueId>(quantize.y()),
                       .scales = static_cast<ValueId>(quantize.scale())};
  const auto is_positive = [](float number) { return std::isnormal(number) && number > 0; };
  if (!is_positive(step.fixed.limit) || !is_positive(step.fixed.least_scale)) {
    return Decline("the divisor and the least scale must be positive, normal numbers");
  }

  ABSL_ASSIGN_OR_RETURN(step.x, RowsOf(quantize.x(), builder));
  if (const auto& up = operation.fusion.up) {
    ABSL_ASSIGN_OR_RETURN(step.up, RowsOf(up->b, builder));
  }
  if (const auto& norm = operation.fusion.norm) {
    step.fixed.normalizes = true;
    step.fixed.epsilon = static_cast<float>(norm->epsilon);
    step.norm_scale = norm->scale;
  }
  if (step.norm_scale) {
    const Value& scale = builder.value(*step.norm_scale);
    if (scale.type != x.type || RowCount(scale) != 1 || scale.dim(-1) != x.dim(-1) ||
        !scale.HasAlignedRows(hopper::kRowAlignmentBytes)) {
      return Decline("a norm's scale must be one row like those of x");
    }
  }
  return step;
}

absl::Status Supports(const Operation& operation, const VariantBuilder& builder) {
  return StepFor(operation, builder).status();
}

absl::Status Lower(const Operation& operation, VariantBuilder& builder) {
  ABSL_ASSIGN_OR_RETURN(const QuantizeStep step, StepFor(operation, builder));
  builder.Emit(step);
  return absl::OkStatus();
}

constexpr std::array<Lowering, 1> kLowerings = {{{.op = v1::Node::kQuantize,
                                                  .kernel = "dynamic_quantize",
                                                  .supports = Supports,
                                                  .lower = Lower,
                                                  .takes_fusion = true}}};

}  // namespace

Lowerings HopperQuantizeLowerings() { return kLowerings; }

}  // namespace kernelwire::cuda
