#include "server/plan/lowering/cuda/packed_matmul.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "absl/status/status_macros.h"
#include "kernels/cuda/hopper/launch.h"
#include "kernels/cuda/matmul/portable/matmul.h"
#include "kernels/cuda/matmul/portable/packed.h"
#include "server/plan/ir/strides.h"
#include "server/plan/lowering/common/matmul_operands.h"
#include "server/plan/lowering/cuda/cublaslt/matmul.h"
#include "server/plan/lowering/cuda/item_runner.h"
#include "server/plan/lowering/cuda/launch_status.h"

namespace kernelwire::cuda {
namespace {

using enum DataType;

constexpr int64_t kLineBytes = 16;
constexpr int kMaxClusterBlocks = 8;

// Whether `value` is contiguous along `axis`, in lines that start and end on multiples of 16 bytes.
bool HasWholeLines(const Value& value, int axis) {
  const auto is_whole = [&](const Dim& count) {
    return FillsMultipleOf(kLineBytes, value.type, count);
  };
  for (int other = -value.rank(); other < 0; ++other) {
    if (other != axis && value.dim(other) != 1 && !is_whole(value.stride(other))) return false;
  }
  return value.stride(axis) == 1 && is_whole(value.dim(axis)) &&
         value.alignment_bytes >= kLineBytes;
}

// Whether the kernel can do all that follows the accumulators.
bool FinishesItself(const MatmulOperands& matmul, const BlasRecipe& recipe,
                    const VariantBuilder& builder) {
  const DataType type = recipe.b.staged.value_or(Value()).type;
  const Value& c = builder.value(matmul.c);
  const auto is_readable = [&](std::optional<ValueId> id) {
    if (!id) return true;
    const Value& addend = builder.value(*id);
    return addend.type == type && addend.dim(-1) == c.dim(-1) && HasWholeLines(addend, -1);
  };
  return !recipe.a.late_scale && !recipe.b.late_scale && !matmul.c_scale &&
         (c.type == kFloat32 || c.type == type) && HasWholeLines(c, -1) &&
         c.dim(-1).IsMultipleOf(kFragmentSize) && is_readable(matmul.bias) &&
         is_readable(matmul.residual);
}

// The largest product of a variant. A batch that shares b counts as rows.
packed::Product ProductOf(const MatmulOperands& matmul, const BlasRecipe& recipe,
                          const VariantBuilder& builder) {
  const Value& b = builder.value(matmul.b.values);
  const Value& c = builder.value(matmul.c);
  const bool shares_b = RowCount(b, 2) == 1;
  const int64_t k = builder.Largest(b.dim(-2));
  int64_t groups = 1;
  if (matmul.b.scale && builder.value(*matmul.b.scale).rank() > 1) {
    groups = std::max<int64_t>(builder.Largest(builder.value(*matmul.b.scale).dim(-2)), 1);
  }
  return {.batch = shares_b ? 1 : builder.Largest(RowCount(c, 2)),
          .rows = builder.Largest(shares_b ? RowCount(c) : c.dim(-2)),
          .columns = builder.Largest(b.dim(-1)),
          .k = k,
          .group = k / groups,
          .bits = BitsOf(b.type),
          .fits_epilogue = FinishesItself(matmul, recipe, builder),
          .most_cluster_blocks = builder.device().compute_capability == hopper::kComputeCapability
                                     ? kMaxClusterBlocks
                                     : 1,
          .multiprocessors = builder.device().processors};
}

absl::Status CheckBlocks(const ScaledValue& weights, const VariantBuilder& builder) {
  const Dim& k = builder.value(weights.values).dim(-2);
  int64_t agreed = 0;
  for (const std::optional<ValueId> id : {weights.scale, weights.zero_point}) {
    if (!id) continue;
    const Value& table = builder.value(*id);
    Dim extent = 0;
    for (int axis = 0; axis < table.rank(); ++axis)
      extent = extent + table.dim(axis) * table.stride(axis);
    if (!extent.valid() || builder.Largest(extent) > INT32_MAX) {
      return Decline("b's scales span too many elements");
    }
    if (table.rank() < 2 || table.dim(-2) == 1) continue;
    const int64_t block = k.DividedBy(table.dim(-2)).value_or(0).constant().value_or(0);
    if (block < kFragmentSize || !std::has_single_bit(static_cast<uint64_t>(block)) ||
        (agreed != 0 && block != agreed)) {
      return Decline("blocks along K must have one size, a power of two from ", kFragmentSize,
                     " on");
    }
    agreed = block;
  }
  return absl::OkStatus();
}

absl::Status CheckWeights(const ScaledValue& weights, const VariantBuilder& builder) {
  const Value& b = builder.value(weights.values);
  if (BitsOf(b.type) == 6 || b.type == kFp8E8M0 || b.type == kBool) {
    return Decline("it takes no b of type ", b.type);
  }
  if (!HasWholeLines(b, b.stride(-2) == 1 ? -2 : -1) || !b.dim(-2).IsMultipleOf(kFragmentSize)) {
    return Decline("it needs K in multiples of 8, and b's lines in multiples of 16 bytes");
  }
  if (weights.scale) {
    const DataType type = builder.value(*weights.scale).type;
    if (!HoldsAccumulators(type) && type != kFp8E4M3 && type != kFp8E8M0) {
      return Decline("it takes no scales of type ", type);
    }
  }
  if (weights.zero_point &&
      (IsFloat(b.type) || builder.value(*weights.zero_point).type != b.type)) {
    return Decline("it takes zero points only for integers, and of b's type");
  }
  return CheckBlocks(weights, builder);
}

// The rows of a as the kernel reads them, in `type`.
absl::StatusOr<ValueId> ReadableRows(const ScaledValue& source, DataType type,
                                     VariantBuilder& builder) {
  const Value& a = builder.value(source.values);
  if (source.scale || a.type != type) {
    const Value staged = {.type = type, .dims = a.dims, .strides = ContiguousStrides(a.dims)};
    return Stage({.source = source, .staged = staged}, "a", builder);
  }
  if (HasWholeLines(a, -1)) return source.values;
  builder.Note("a is copied: its rows must be contiguous, and start on multiples of 16 bytes");
  const ValueId copy = builder.Temporary(type, a.dims);
  ABSL_RETURN_IF_ERROR(builder.Copy(source.values, copy));
  return copy;
}

struct PackedStep {
  absl::Status operator()(const StepContext& context) const {
    cudaStream_t stream = context.launch_context().cuda_stream;
    const MatmulOutput output = matmul.Bind(context).output;
    const MatmulArgs product = {.a = {.values = context[a]},
                                .b = b.Bind(context),
                                .output = sums ? MatmulOutput{.c = context[sums]} : output};
    if (product.k() == 0) return LaunchStatus(LaunchPlainMatmul(matmul.Bind(context), stream));
    const int64_t stride = context.Evaluate(split_stride);
    ABSL_RETURN_IF_ERROR(
        LaunchStatus(LaunchPackedMatmul(product, tiling, stride, LaunchSiteIn(context))));
    if (!sums) return absl::OkStatus();
    return LaunchStatus(LaunchFinish({.accumulators = product.output.c,
                                      .a_scale = context[a_scale],
                                      .b_scale = context[b_scale],
                                      .output = output,
                                      .splits = tiling.splits,
                                      .split_stride = stride},
                                     LaunchSiteIn(context)));
  }

  MatmulOperands matmul;
  // What the kernel reads, and the scales that these still lack.
  ValueId a;
  ScaledValue b;
  std::optional<ValueId> a_scale;
  std::optional<ValueId> b_scale;
  packed::Tiling tiling;
  // What the first split writes, unless the kernel writes c itself.
  std::optional<ValueId> sums;
  Dim split_stride;
};

}  // namespace

absl::Status SupportsPackedMatmul(const Operation& operation, const VariantBuilder& builder) {
  const MatmulOperands matmul(operation, builder);
  if (BitsOf(builder.value(matmul.b.values).type) > 8 || !SupportsBlas(operation, builder).ok()) {
    return Decline("");
  }
  const absl::StatusOr<BlasRecipe> recipe = ChooseBlasRecipe(matmul, builder);
  if (!recipe.ok() || !recipe->b.staged || !IsHalf(recipe->b.staged->type)) return Decline("");
  const packed::Product product = ProductOf(matmul, *recipe, builder);
  const int64_t all_rows = builder.Largest(RowCount(builder.value(matmul.c)));
  if (std::max({all_rows, product.columns, product.k}) > packed::kMaxSize ||
      all_rows * CeilDiv(product.columns, packed::kTileColumns) > packed::kMaxSize) {
    return Decline("the product is too large");
  }
  return CheckWeights(recipe->b.source, builder);
}

absl::Status PackedMatmulPays(const Operation& operation, const VariantBuilder& builder) {
  ABSL_RETURN_IF_ERROR(SupportsPackedMatmul(operation, builder));
  const MatmulOperands matmul(operation, builder);
  ABSL_ASSIGN_OR_RETURN(const BlasRecipe recipe, ChooseBlasRecipe(matmul, builder));
  const packed::Product product = ProductOf(matmul, recipe, builder);
  if (product.PackedNanoseconds(product.BestTiling()) <= product.WidenedNanoseconds()) {
    return absl::OkStatus();
  }
  return Decline("at these sizes, widening b for cuBLASLt is faster");
}

bool PackedMatmulFuses(const Operation& operation, const VariantBuilder& builder) {
  const MatmulOperands matmul(operation, builder);
  const absl::StatusOr<BlasRecipe> recipe = ChooseBlasRecipe(matmul, builder);
  return FitsMatmulOutput(operation, builder) && recipe.ok() &&
         FinishesItself(matmul, *recipe, builder);
}

absl::Status LowerPackedMatmul(const Operation& operation, VariantBuilder& builder) {
  const MatmulOperands matmul(operation, builder);
  ABSL_ASSIGN_OR_RETURN(const BlasRecipe recipe, ChooseBlasRecipe(matmul, builder));
  const DataType type = recipe.b.staged.value_or(Value()).type;
  ABSL_ASSIGN_OR_RETURN(const ValueId a, ReadableRows(recipe.a.source, type, builder));
  const packed::Product product = ProductOf(matmul, recipe, builder);
  PackedStep step = {.matmul = matmul,
                     .a = a,
                     .b = recipe.b.source,
                     .a_scale = recipe.a.late_scale,
                     .b_scale = recipe.b.late_scale,
                     .tiling = product.BestTiling()};
  if (!product.IsOneLaunch(step.tiling)) {
    builder.Note("a second pass reads float32 accumulators and writes c");
    const Dims& dims = builder.value(matmul.c).dims;
    Dims padded = dims;
    padded.back() = RoundUp(product.columns, kFragmentSize);
    step.split_stride = Volume(padded);
    const ValueId all = builder.Temporary(kFloat32, {step.tiling.splits, step.split_stride});
    step.sums = builder.View(all, dims, ContiguousStrides(padded));
  }
  builder.Emit(std::move(step));
  return absl::OkStatus();
}

}  // namespace kernelwire::cuda
