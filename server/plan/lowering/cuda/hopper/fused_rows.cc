// Runs what FuseDynamicQuantization and FuseResidualsAndNorms make.

#include "kernels/cuda/elementwise/hopper/fused_rows.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "absl/status/status_macros.h"
#include "base/element.h"
#include "graph/ir/data_type.h"
#include "server/plan/ir/strides.h"
#include "server/plan/lowering/cuda/hopper/launch.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

using hopper::FusedRows;

// A value as rows, or nothing.
struct Rows {
  FusedRows::Rows Bind(const StepContext& context) const {
    return {context[id].data, context.Evaluate(stride)};
  }

  std::optional<ValueId> id;
  Dim stride;
};

struct NormWeights {
  void Bind(const StepContext& context, FusedRows::Norm& norm) const {
    norm.scale = scale.Bind(context);
    norm.bias = bias.Bind(context);
  }

  Rows scale, bias;
};

struct FusedRowsStep {
  absl::Status operator()(const StepContext& context) const {
    FusedRows args = fixed;
    args.rows = context[x.id].volume() / args.length;
    args.x = x.Bind(context);
    first_norm.Bind(context, args.first_norm);
    args.residual = residual.Bind(context);
    args.sum = sum.Bind(context);
    norm.Bind(context, args.norm);
    args.up = up.Bind(context);
    args.y = y.Bind(context);
    args.scales = static_cast<float*>(context[scales].data);
    return LaunchStatus(hopper::LaunchFusedRows(args, where.In(context)));
  }

  HopperLaunch where;
  FusedRows fixed;
  Rows x, residual, sum, up, y;
  NormWeights first_norm, norm;
  std::optional<ValueId> scales;
};

class StepReader {
 public:
  // `like` has the type and the dimensions of every stage's rows.
  StepReader(const Value& like, const VariantBuilder& builder)
      : like_(like), builder_(builder), step_{.where = HopperLaunch(builder.device())} {}

  absl::StatusOr<FusedRowsStep> Read(const Operation& operation) && {
    const v1::Node& node = operation.node;
    const MatmulFusion& fusion = operation.fusion;
    const int64_t length = like_.dim(-1).constant().value_or(0);
    if (node.has_quantize()) {
      ABSL_RETURN_IF_ERROR(CheckTypes(node.quantize()));
    } else if (!IsHalf(like_.type)) {
      return Decline("");
    }
    if (length == 0 || length % hopper::kLeastQuantizedBlock != 0 ||
        length > hopper::kMaxFusedRowLength || builder_.Largest(RowCount(like_)) > INT32_MAX) {
      return Decline("it takes rows of a fixed length up to ", hopper::kMaxFusedRowLength,
                     ", in multiples of ", hopper::kLeastQuantizedBlock);
    }
    step_.fixed = {
        .type = like_.type, .length = static_cast<int>(length), .activation = operation.epilogue};

    if (node.has_quantize()) {
      ABSL_RETURN_IF_ERROR(ReadQuantize(operation));
    } else if (!node.has_pointwise()) {
      ABSL_RETURN_IF_ERROR(ReadNorm(AsRowNorm(node, like_), step_.fixed.norm, step_.norm));
      ABSL_ASSIGN_OR_RETURN(
          step_.y, RowsOf(node.has_rms_norm() ? node.rms_norm().y() : node.layer_norm().y()));
    }
    if (fusion.residual) ABSL_RETURN_IF_ERROR(ReadResidual(operation));
    return std::move(step_);
  }

 private:
  absl::StatusOr<Rows> RowsOf(int64_t id) const {
    const Value& value = builder_.value(id);
    if (value.type != like_.type || value.dims != like_.dims) return Decline("");
    const std::optional<Dim> stride = RowStride(value);
    if (!stride || !value.HasAlignedRows(hopper::kRowAlignmentBytes)) {
      return Decline(
          "it needs contiguous, evenly spaced rows that start on a multiple of 16 bytes");
    }
    return Rows{.id = static_cast<ValueId>(id), .stride = *stride};
  }

  absl::Status ReadNorm(const std::optional<MatmulFusion::Norm>& norm, FusedRows::Norm& fixed,
                        NormWeights& weights) const {
    if (!norm) return Decline("");
    fixed = {
        .present = true, .centered = norm->centered, .epsilon = static_cast<float>(norm->epsilon)};
    weights.scale.id = norm->scale;
    weights.bias.id = norm->bias;
    for (const std::optional<ValueId>& id : {norm->scale, norm->bias}) {
      if (!id) continue;
      const Value& row = builder_.value(*id);
      if (row.type != like_.type || RowCount(row) != 1 || row.dim(-1) != like_.dim(-1) ||
          !row.HasAlignedRows(hopper::kRowAlignmentBytes)) {
        return Decline("a norm's scale and bias must each be one row like those of x");
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadResidual(const Operation& operation) {
    const std::span<const v1::Node> chain = operation.chain;
    const v1::Node& first = chain.front();
    const v1::Node& add = !first.has_rms_norm() ? first
                          : chain.size() > 1    ? chain[1]
                                                : operation.node;
    ABSL_ASSIGN_OR_RETURN(step_.residual, RowsOf(*operation.fusion.residual));
    if (add.pointwise().has_output()) {
      ABSL_ASSIGN_OR_RETURN(step_.sum, RowsOf(add.pointwise().output()));
    }
    ABSL_ASSIGN_OR_RETURN(
        step_.x, RowsOf(first.has_rms_norm() ? first.rms_norm().x() : add.pointwise().inputs(0)));
    if (!first.has_rms_norm()) return absl::OkStatus();
    if (first.rms_norm().y() == operation.fusion.residual ||
        builder_.value(first.rms_norm().y()).type != like_.type) {
      return Decline("");
    }
    return ReadNorm(AsRowNorm(first, like_), step_.fixed.first_norm, step_.first_norm);
  }

  absl::Status CheckTypes(const v1::Quantize& quantize) const {
    if (IsHalf(like_.type) && builder_.value(quantize.y()).type == DataType::kFp8E4M3 &&
        builder_.value(quantize.scale()).type == DataType::kFloat32) {
      return absl::OkStatus();
    }
    return Decline("it takes float16 or bfloat16 to E4M3, with float32 scales");
  }

  absl::Status CheckBlocks(const v1::Quantize& quantize) const {
    const Value& y = builder_.value(quantize.y());
    const Value& scales = builder_.value(quantize.scale());
    const int64_t length = step_.fixed.length;
    const int64_t block = quantize.block_size();
    if (block != length &&
        (!std::has_single_bit(static_cast<uint64_t>(block)) || length % block != 0 ||
         block < hopper::kLeastQuantizedBlock || block > hopper::kMaxQuantizedBlock)) {
      return Decline("it takes whole rows, or blocks of a power of two from ",
                     hopper::kLeastQuantizedBlock, " to ", hopper::kMaxQuantizedBlock);
    }
    if (!y.IsContiguous() || y.alignment_bytes < hopper::kLeastQuantizedBlock ||
        !scales.IsContiguous() || Volume(scales.dims) != RowCount(like_) * (length / block)) {
      return Decline("it writes contiguous results, with y on a multiple of 8 bytes");
    }
    return absl::OkStatus();
  }

  // The second input of a pointwise node.
  float ConstantOf(const v1::Node& node) const {
    const Value& constant = builder_.value(node.pointwise().inputs(1));
    return Decode<float>(constant.type, constant.constant_code.value_or(0));
  }

  absl::Status ReadQuantize(const Operation& operation) {
    const v1::Quantize& quantize = operation.node.quantize();
    ABSL_RETURN_IF_ERROR(CheckBlocks(quantize));
    FusedRows& fixed = step_.fixed;
    fixed.block_size = static_cast<int>(quantize.block_size());
    fixed.limit = ConstantOf(operation.chain.end()[-2]);
    fixed.least_scale = ConstantOf(operation.chain.back());
    const auto is_positive = [](float number) { return std::isnormal(number) && number > 0; };
    if (!is_positive(fixed.limit) || !is_positive(fixed.least_scale)) {
      return Decline("the divisor and the least scale must be positive, normal numbers");
    }

    step_.y.id = static_cast<ValueId>(quantize.y());
    step_.scales = static_cast<ValueId>(quantize.scale());
    ABSL_ASSIGN_OR_RETURN(step_.x, RowsOf(quantize.x()));
    if (const auto& up = operation.fusion.up) {
      ABSL_ASSIGN_OR_RETURN(step_.up, RowsOf(up->b));
    }
    if (!operation.fusion.norm) return absl::OkStatus();
    return ReadNorm(operation.fusion.norm, fixed.norm, step_.norm);
  }

  const Value& like_;
  const VariantBuilder& builder_;
  FusedRowsStep step_;
};

absl::StatusOr<FusedRowsStep> StepFor(const Operation& operation, const VariantBuilder& builder) {
  const v1::Node& node = operation.node;
  const bool is_fused = node.has_quantize() ? !operation.chain.empty() : !operation.fusion.empty();
  if (!is_fused || !HoldsAccumulators(FromProto(node.compute_data_type())) ||
      builder.device().compute_capability != hopper::kComputeCapability) {
    return Decline("");
  }
  const int64_t like = node.has_quantize()     ? node.quantize().x()
                       : node.has_rms_norm()   ? node.rms_norm().x()
                       : node.has_layer_norm() ? node.layer_norm().x()
                                               : node.pointwise().output();
  return StepReader(builder.value(like), builder).Read(operation);
}

absl::Status Supports(const Operation& operation, const VariantBuilder& builder) {
  return StepFor(operation, builder).status();
}

absl::Status Lower(const Operation& operation, VariantBuilder& builder) {
  ABSL_ASSIGN_OR_RETURN(FusedRowsStep step, StepFor(operation, builder));
  builder.Emit(std::move(step));
  return absl::OkStatus();
}

constexpr std::array<Lowering, 4> kLowerings = {{
    {v1::Node::kQuantize, "dynamic_quantize", Supports, Lower, /*takes_fusion=*/true},
    {v1::Node::kRmsNorm, "residual_norm", Supports, Lower, /*takes_fusion=*/true},
    {v1::Node::kLayerNorm, "residual_norm", Supports, Lower, /*takes_fusion=*/true},
    {v1::Node::kPointwise, "residual_norm", Supports, Lower, /*takes_fusion=*/true},
}};

}  // namespace

Lowerings HopperFusedRowLowerings() { return kLowerings; }

}  // namespace kernelwire::cuda
