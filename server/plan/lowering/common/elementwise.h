#pragma once

// Quantize, dequantize and iota, for both devices. See item_lowering.h.

#include <cstdint>
#include <optional>

#include "absl/status/status_macros.h"
#include "kernels/common/elementwise/iota.h"
#include "kernels/common/elementwise/quantization.h"
#include "server/plan/lowering/common/item_lowering.h"

namespace kernelwire {

// The contiguous values of a quantize or dequantize node.
struct QuantizationOperands {
  template <typename Real>
  Quantization<Real> Resolve(const StepContext& context) const {
    const TensorRef input = context[x];
    const TensorRef scales = context[scale];
    Quantization<Real> work{.quantizes = quantizes,
                            .x = BroadcastRef<1>(input),
                            .y = BroadcastRef<1>(context[y]),
                            .scale = BroadcastRef<3>(scales),
                            .zero_point = BroadcastRef<1>(context[zero_point]),
                            .volume = input.volume()};
    work.scale.strides = {};
    if (scales.volume() == 1) return work;

    work.axis_size = input.dim(axis);
    for (int inner = axis + 1; inner < input.rank; ++inner) work.inner_size *= input.dim(inner);
    if (block_size == 0) {
      work.scale.strides = {0, 1, 0};
    } else {
      work.block_size = block_size;
      work.scale.strides = {scales.dim(axis) * work.inner_size, work.inner_size, 1};
    }
    return work;
  }

  bool quantizes = false;
  ValueId x = 0;
  ValueId scale = 0;
  std::optional<ValueId> zero_point;
  ValueId y = 0;
  int axis = 0;
  int64_t block_size = 0;
};

// Quantize and Dequantize have the same fields.
template <typename Runner, typename Message>
absl::Status LowerQuantizationMessage(const v1::Node& node, const Message& message,
                                      VariantBuilder& builder) {
  const auto contiguous = [&](int64_t id, std::string_view operand) {
    return builder.Contiguous(static_cast<ValueId>(id), builder.value(id).type, operand);
  };
  const auto y = static_cast<ValueId>(message.y());
  const Value& result = builder.value(y);
  QuantizationOperands operands{
      .quantizes = node.has_quantize(),
      .y = result.IsContiguous() ? y : builder.Temporary(result.type, result.dims),
      .axis = message.axis(),
      .block_size = message.block_size()};
  ABSL_ASSIGN_OR_RETURN(operands.x, contiguous(message.x(), "x"));
  ABSL_ASSIGN_OR_RETURN(operands.scale, contiguous(message.scale(), "scale"));
  if (message.has_zero_point()) {
    ABSL_ASSIGN_OR_RETURN(operands.zero_point, contiguous(message.zero_point(), "zero_point"));
  }
  EmitItems<Runner>(builder, NeedsDouble(node, builder.value(message.x()), result),
                    [operands]<typename Real>(Real, const StepContext& context) {
                      return operands.Resolve<Real>(context);
                    });
  if (operands.y == y) return absl::OkStatus();
  builder.Note("copied y: the kernel writes contiguous elements");
  return builder.Copy(operands.y, y);
}

template <typename Runner>
absl::Status LowerQuantization(const Operation& operation, VariantBuilder& builder) {
  const v1::Node& node = operation.node;
  return node.has_quantize() ? LowerQuantizationMessage<Runner>(node, node.quantize(), builder)
                             : LowerQuantizationMessage<Runner>(node, node.dequantize(), builder);
}

template <typename Runner>
absl::Status LowerIota(const Operation& operation, VariantBuilder& builder) {
  builder.Emit(
      [output = static_cast<ValueId>(operation.node.iota().output())](const StepContext& context) {
        return Runner::Run(Iota{context[output]}, context);
      });
  return absl::OkStatus();
}

}  // namespace kernelwire
