#include "server/plan/lowering/cuda/cublaslt/scaled_fp8.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/portable.h"
#include "kernels/cuda/hopper/launch.h"
#include "kernels/cuda/matmul/cublaslt/scaled_fp8.h"
#include "kernels/cuda/matmul/portable/matmul.h"
#include "server/plan/ir/strides.h"
#include "server/plan/lowering/common/matmul_operands.h"
#include "server/plan/lowering/cuda/cublaslt/matmul.h"
#include "server/plan/lowering/cuda/item_runner.h"
#include "server/plan/lowering/cuda/launch_status.h"

namespace kernelwire::cuda {
namespace {

using enum DataType;

constexpr int64_t kLineBytes = 16;
// Keeps every size, and the bytes of every stride, within 32 bits.
constexpr int64_t kMaxSide = int64_t{1} << 28;

// The stride of its rows, with the batch folded in, if cuBLASLt can address them.
std::optional<int64_t> LeadingOf(const Value& value) {
  const std::optional<Dim> stride = RowCount(value) == 1 ? value.dim(-1) : RowStride(value);
  const std::optional<int64_t> leading = stride ? stride->constant() : std::nullopt;
  const bool fits = leading && leading >= value.dim(-1).constant() && *leading <= kMaxSide;
  return fits && value.HasAlignedRows(kLineBytes) ? leading : std::nullopt;
}

// The scales that a tensor has along a negative `axis`.
Dim CountAlong(int axis, std::optional<ValueId> scale, const VariantBuilder& builder) {
  return scale && builder.value(*scale).rank() >= -axis ? builder.value(*scale).dim(axis) : 1;
}

// Whether `count` scales share `size` elements in whole blocks. One scale always does.
bool CoversBlocks(const Dim& count, const Dim& size) {
  return count == 1 || size.DividedBy(count * kFp8ScaleBlock).has_value();
}

Dims AsMatrix(const Value& value) { return {RowCount(value), value.dim(-1)}; }

// Whether the scale still stretches over `values` once both have their batches folded into rows.
bool Folds(const ScaledValue& input, const VariantBuilder& builder) {
  if (!input.scale) return true;
  const Value& values = builder.value(input.values);
  const Value& scale = builder.value(*input.scale);
  const Dim rows = RowCount(scale);
  return (rows == 1 || rows == RowCount(values) || RowCount(values) == values.dim(-2)) &&
         ReshapedStrides(scale, AsMatrix(scale));
}

absl::StatusOr<BlasScalings> ScalingsOf(const MatmulOperands& matmul,
                                        const VariantBuilder& builder) {
  const Value& b = builder.value(matmul.b.values);
  const Dim a_blocks = CountAlong(-1, matmul.a.scale, builder);
  const Dim b_blocks = CountAlong(-2, matmul.b.scale, builder);
  if (a_blocks == 1 && b_blocks == 1) {
    return BlasScalings{.a = BlasScaling::kLines, .b = BlasScaling::kLines};
  }
  if (!CoversBlocks(a_blocks, b.dim(-2)) || !CoversBlocks(b_blocks, b.dim(-2))) {
    return Decline("it takes blocks of a multiple of ", kFp8ScaleBlock, " along k");
  }
  const bool is_square = CoversBlocks(CountAlong(-1, matmul.b.scale, builder), b.dim(-1));
  return BlasScalings{.a = BlasScaling::kRuns,
                      .b = is_square ? BlasScaling::kSquares : BlasScaling::kRuns};
}

// Whether cuBLASLt can write c. With these scales, it is known to have no epilogue but a bias.
bool FinishesItself(const MatmulOperands& matmul, const VariantBuilder& builder) {
  const Value& c = builder.value(matmul.c);
  if (!HoldsAccumulators(c.type) || !LeadingOf(c) || matmul.c_scale ||
      matmul.epilogue.activation != Activation::kNone) {
    return false;
  }
  if (!matmul.bias) return true;
  const Value& bias = builder.value(*matmul.bias);
  return IsHalf(c.type) && bias.type == c.type && bias.dim(-1) == c.dim(-1) &&
         bias.HasAlignedRows(kLineBytes);
}

// Rows that cuBLASLt can address.
struct Lines {
  BlasMatrix Bind(const StepContext& context, bool column_major = false) const {
    const TensorRef tensor = context[id];
    return {
        .data = tensor.data, .type = tensor.type, .column_major = column_major, .leading = leading};
  }

  ValueId id = 0;
  int64_t leading = 0;
};

struct ScaledFp8Step {
  absl::Status operator()(const StepContext& context) const {
    const MatmulArgs args = matmul.Bind(context);
    if (const absl::Status status = Multiply(context, args); !status.ok()) {
      LOG_EVERY_N_SEC(WARNING, 60) << "a slow kernel scales " << args.m() << " x " << args.k()
                                   << " x " << args.n() << " in FP8, since " << status.message();
      return LaunchStatus(LaunchPlainMatmul(args, context.launch_context().cuda_stream));
    }
    if (c.id == matmul.c) return absl::OkStatus();
    return LaunchStatus(LaunchFinish({.accumulators = context[c.id], .output = args.output},
                                     SecondLaunchSiteIn(context)));
  }

  absl::Status Multiply(const StepContext& context, const MatmulArgs& args) const {
    const ScaledFp8Product product = {
        .problem = {.m = args.output.c.volume() / args.n(),
                    .n = args.n(),
                    .k = args.k(),
                    .a = a.Bind(context),
                    .b = b.Bind(context, /*column_major=*/true),
                    .c = c.Bind(context),
                    .bias = c.id == matmul.c ? args.output.bias.data : nullptr},
        .scalings = scalings,
        .a_scale = context[a_scale],
        .b_scale = context[b_scale],
        .a_table = static_cast<float*>(context[a_table].data),
        .b_table = static_cast<float*>(context[b_table].data),
        .padded_a = static_cast<std::byte*>(context[padded_a].data),
        .padded_c = static_cast<std::byte*>(context[padded_c].data)};
    const LaunchContext& where = context.launch_context();
    for (const ScaledFp8Call& call : CallsFor(product)) {
      ABSL_RETURN_IF_ERROR(LaunchStatus(LaunchRearrangement(call.before, where.cuda_stream)));
      ABSL_RETURN_IF_ERROR(
          where.blas->Multiply(call.problem, scalings, where.blas_workspace, where.cuda_stream));
      ABSL_RETURN_IF_ERROR(LaunchStatus(LaunchRearrangement(call.after, where.cuda_stream)));
    }
    return absl::OkStatus();
  }

  MatmulOperands matmul;
  BlasScalings scalings;
  Lines a;
  Lines b;
  Lines c;  // The matmul's, or accumulators for a second pass.
  // As in ScaledFp8Product.
  std::optional<ValueId> a_scale;
  std::optional<ValueId> b_scale;
  ValueId a_table = 0;
  ValueId b_table = 0;
  std::optional<ValueId> padded_a;
  std::optional<ValueId> padded_c;
};

// `id` itself, or else a copy.
absl::StatusOr<Lines> ReadableLines(ValueId id, std::string_view name, VariantBuilder& builder) {
  const Value& value = builder.value(id);
  if (const std::optional<int64_t> leading = LeadingOf(value)) return Lines{id, *leading};
  builder.Note(absl::StrCat(name, " is copied: cuBLASLt reads aligned, contiguous lines along k"));
  const ValueId copy = builder.Temporary(value.type, value.dims);
  ABSL_RETURN_IF_ERROR(builder.Copy(id, copy));
  return Lines{copy, builder.Largest(value.dim(-1))};
}

Lines Destination(const MatmulOperands& matmul, VariantBuilder& builder) {
  const Value& c = builder.value(matmul.c);
  const int64_t n = builder.Largest(c.dim(-1));
  if (FinishesItself(matmul, builder)) return {matmul.c, LeadingOf(c).value_or(n)};
  builder.Note("a second pass reads float32 accumulators and writes c");
  return {builder.Temporary(kFloat32, c.dims), n};
}

std::optional<ValueId> Folded(std::optional<ValueId> id, VariantBuilder& builder) {
  if (!id) return std::nullopt;
  const Dims dims = AsMatrix(builder.value(*id));
  return builder.View(*id, dims, ReshapedStrides(builder.value(*id), dims).value_or(Dims()));
}

void ReserveScratch(ScaledFp8Step& step, VariantBuilder& builder) {
  const Value& a = builder.value(step.a.id);
  const Value& c = builder.value(step.c.id);
  const bool has_blocks = step.scalings.a != BlasScaling::kLines;
  const int64_t blocks = has_blocks ? builder.Largest(a.dim(-1)) / kFp8ScaleBlock : 1;
  const int64_t rows = RoundUp(builder.Largest(RowCount(a)), kBlockRowsMultiple);
  step.a_table = builder.Temporary(kFloat32, {blocks, rows});
  // It has room for either layout.
  step.b_table = builder.Temporary(kFloat32, {blocks, c.dim(-1)});
  if (!has_blocks || RowCount(a).IsMultipleOf(kBlockRowsMultiple)) return;
  builder.Note(absl::StrCat("rows are padded to a multiple of ", kBlockRowsMultiple));
  step.padded_a = builder.Temporary(a.type, {std::min(rows, kMaxPaddedRows), a.dim(-1)});
  step.padded_c = builder.Temporary(c.type, {std::min(rows, kMaxPaddedRows), c.dim(-1)});
}

std::string_view Describe(BlasScalings scalings) {
  if (scalings.b == BlasScaling::kLines) return "row and column";
  return scalings.b == BlasScaling::kSquares ? "1 x 128 and 128 x 128" : "1 x 128 and 128 x 1";
}

}  // namespace

absl::Status SupportsScaledFp8(const Operation& operation, const VariantBuilder& builder) {
  const MatmulOperands matmul(operation, builder);
  const Value& a = builder.value(matmul.a.values);
  const Value& b = builder.value(matmul.b.values);
  const auto varies = [&](std::optional<ValueId> scale) {
    return scale && Volume(builder.value(*scale).dims) != 1;
  };
  if (builder.device().compute_capability != hopper::kComputeCapability || !IsOcpFp8(a.type) ||
      !IsOcpFp8(b.type) || !(varies(matmul.a.scale) || varies(matmul.b.scale))) {
    return Decline("");
  }
  if (a.type != kFp8E4M3 || b.type != kFp8E4M3 || matmul.b.zero_point ||
      matmul.accumulator_type != kFloat32) {
    return Decline("it takes E4M3 without a zero point, and computes in float32");
  }
  const auto fits = [](const Dim& side) {
    const int64_t size = side.constant().value_or(0);
    return size > 0 && size <= kMaxSide && size % kLineBytes == 0;
  };
  if (!fits(b.dim(-2)) || !fits(b.dim(-1)) || builder.Largest(RowCount(a)) > kMaxSide) {
    return Decline("it needs a fixed k and n, in multiples of ", kLineBytes);
  }
  if (RowCount(b) != b.dim(-2) || !Folds(matmul.a, builder) || !Folds(matmul.b, builder)) {
    return Decline("it takes one matrix of b, and a batch whose scales are evenly spaced rows");
  }
  ABSL_ASSIGN_OR_RETURN(const BlasScalings scalings, ScalingsOf(matmul, builder));
  // The general path's second pass applies such scales for free.
  if (scalings.a == BlasScaling::kLines && !FinishesItself(matmul, builder)) return Decline("");
  return SupportsBlasLt(operation, builder);
}

absl::Status LowerScaledFp8(const Operation& operation, VariantBuilder& builder) {
  ScaledFp8Step step = {.matmul = MatmulOperands(operation, builder)};
  const MatmulOperands& matmul = step.matmul;
  ABSL_ASSIGN_OR_RETURN(step.scalings, ScalingsOf(matmul, builder));
  builder.Note(absl::StrCat("cuBLASLt applies ", Describe(step.scalings), " scales"));

  const Value& b = builder.value(matmul.b.values);
  const ValueId columns =
      builder.View(matmul.b.values, {b.dim(-1), b.dim(-2)}, {b.stride(-1), b.stride(-2)});
  ABSL_ASSIGN_OR_RETURN(step.a, ReadableLines(matmul.a.values, "a", builder));
  ABSL_ASSIGN_OR_RETURN(step.b, ReadableLines(columns, "b", builder));
  step.c = Destination(matmul, builder);
  step.a_scale = Folded(matmul.a.scale, builder);
  step.b_scale = Folded(matmul.b.scale, builder);
  ReserveScratch(step, builder);
  builder.Emit(std::move(step));
  return absl::OkStatus();
}

}  // namespace kernelwire::cuda
