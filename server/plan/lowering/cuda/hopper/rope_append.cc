// Runs a RoPE, and what FuseRopeAndAppends makes of one, the norm before it and cache appends.

#include "kernels/cuda/indexing/hopper/rope_append.h"

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "graph/ir/data_type.h"
#include "server/plan/ir/strides.h"
#include "server/plan/lowering/cuda/hopper/launch.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

using hopper::RopeAppend;

constexpr int kHeadAxes = 2;
constexpr int64_t kMaxHeads = 1 << 14;  // Keeps the grid within its limits.

// A value as rows of heads, or of indices, or nothing.
struct Strided {
  RopeAppend::Heads AsHeads(const StepContext& context) const {
    return {context[id].data, context.Evaluate(row_stride), context.Evaluate(head_stride)};
  }
  RopeAppend::Indices AsIndices(const StepContext& context) const {
    return {static_cast<const int32_t*>(context[id].data), context.Evaluate(row_stride)};
  }

  std::optional<ValueId> id;
  Dim row_stride;
  Dim head_stride;
};

struct RotationOperands {
  void Bind(const StepContext& context, RopeAppend::Rotation& args) const {
    args.x = x.AsHeads(context);
    args.y = y.AsHeads(context);
    args.norm_scale = norm_scale.AsHeads(context);
    args.positions = positions.AsIndices(context);
    args.cos = cos.AsHeads(context);
    args.sin = sin.AsHeads(context);
    args.table_rows = context.Evaluate(table_rows);
    args.faults.fault = context.faults().fault;
  }

  Strided x, y, norm_scale, positions, cos, sin;
  Dim table_rows;
};

struct AppendOperands {
  // Validation has bounded a sequence's capacity and the number of pages by 32 bits.
  void Bind(const StepContext& context, RopeAppend::Append& args) const {
    const TensorRef slots = context[cache];
    args.values = values.AsHeads(context);
    args.cache = {slots.data, slots.stride(1), slots.stride(2)};
    args.outer_stride = slots.stride(0);
    args.scales = static_cast<const float*>(context[scales.id].data);
    args.scale_stride = context.Evaluate(scales.row_stride);
    args.sequence_tokens = static_cast<int>(context.Evaluate(sequence_tokens));
    args.starts = starts.AsIndices(context);
    args.pages = static_cast<int>(slots.dim(0));
    args.capacity = args.page_size = static_cast<int>(slots.dim(1));
    args.faults.fault = context.faults().fault;
    if (!page_table) return;
    const TensorRef table = context[page_table];
    args.page_table = {static_cast<const int32_t*>(table.data), table.stride(0)};
    args.page_stride = table.stride(1);
    args.capacity *= static_cast<int>(table.dim(1));
  }

  ValueId cache = 0;
  std::optional<ValueId> page_table;
  Dim sequence_tokens;
  Strided values, scales, starts;
};

struct RopeAppendStep {
  absl::Status operator()(const StepContext& context) const {
    RopeAppend args = fixed;
    args.tokens = context.Evaluate(tokens);
    if (args.tokens == 0) return absl::OkStatus();
    if (rotation) rotation->Bind(context, args.rotation);
    for (size_t i = 0; i < appends.size(); ++i) appends[i].Bind(context, args.appends[i]);
    return LaunchStatus(hopper::LaunchRopeAppend(args, where.In(context)));
  }

  HopperLaunch where;
  RopeAppend fixed;
  Dim tokens;
  std::optional<RotationOperands> rotation;
  std::vector<AppendOperands> appends;
};

class StepReader {
 public:
  explicit StepReader(const VariantBuilder& builder)
      : builder_(builder), step_{.where = HopperLaunch(builder.device())} {}

  absl::StatusOr<RopeAppendStep> Read(const MatmulFusion& fusion) && {
    if (fusion.appends.size() > step_.fixed.appends.size()) return Decline("");
    const Value& first = builder_.value(fusion.rotation ? fusion.rotation->rope.x()
                                                        : fusion.appends.front().append.values());
    const int64_t head_dim = first.dim(-1).constant().value_or(0);
    if (!IsHalf(first.type) || head_dim == 0 || head_dim > RopeAppend::kMaxHeadDim ||
        head_dim % RopeAppend::kThreadElements != 0) {
      return Decline("it takes 16-bit heads of a fixed size up to ", RopeAppend::kMaxHeadDim,
                     ", in multiples of ", RopeAppend::kThreadElements);
    }
    step_.tokens = RowCount(first, kHeadAxes);
    if (builder_.Largest(step_.tokens) > INT32_MAX) return Decline("it has too many tokens");
    step_.fixed = {
        .type = first.type, .head_dim = static_cast<int>(head_dim), .tables_are_constant = true};

    if (fusion.rotation) ABSL_RETURN_IF_ERROR(ReadRotation(*fusion.rotation));
    if (fusion.norm) ABSL_RETURN_IF_ERROR(ReadNorm(*fusion.norm));
    for (const MatmulFusion::Append& append : fusion.appends) {
      ABSL_RETURN_IF_ERROR(ReadAppend(append));
    }
    return std::move(step_);
  }

 private:
  // `value`, repeated over `dims`, with one stride for all but the last `inner_axes` of them.
  absl::StatusOr<Strided> Flatten(int64_t id, const Dims& dims, int inner_axes) const {
    const Value repeated = {.dims = dims, .strides = BroadcastStrides(builder_.value(id), dims)};
    Dims flat(dims.end() - inner_axes, dims.end());
    flat.insert(flat.begin(), RowCount(repeated, inner_axes));
    const std::optional<Dims> strides = ReshapedStrides(repeated, flat);
    if (!strides) return Decline("it needs one stride from each token to the next");
    return Strided{static_cast<ValueId>(id), strides->front(),
                   inner_axes == kHeadAxes ? (*strides)[1] : Dim(0)};
  }

  absl::StatusOr<Strided> HeadsOf(int64_t id, const Dims& dims) const {
    const Value& value = builder_.value(id);
    const int64_t heads = dims[dims.size() - kHeadAxes].constant().value_or(0);
    if (value.type != step_.fixed.type || value.dim(-1) != step_.fixed.head_dim || value.ragged ||
        !value.HasAlignedRows(hopper::kRowAlignmentBytes) || heads == 0 || heads > kMaxHeads) {
      return Decline("it needs a fixed number of aligned heads, all of one type and size");
    }
    return Flatten(id, dims, kHeadAxes);
  }

  // Notes that the kernel looks something up in it.
  const Value& Table(int64_t id) {
    step_.fixed.tables_are_constant &= builder_.IsReadOnly(static_cast<ValueId>(id));
    return builder_.value(id);
  }

  absl::Status ReadRotation(const MatmulFusion::Rotation& rotation) {
    const v1::Rope& rope = rotation.rope;
    if (rope.has_positions() && Table(rope.positions()).type != DataType::kInt32) {
      return Decline("RoPE needs int32 positions");
    }
    const Value& cos = Table(rope.cos());
    const Value& sin = Table(rope.sin());
    const int64_t pairs = cos.dim(-1).constant().value_or(1);
    if ((cos.type != DataType::kFloat32 && cos.type != step_.fixed.type) || sin.type != cos.type ||
        !cos.HasAlignedRows(hopper::kRowAlignmentBytes) ||
        !sin.HasAlignedRows(hopper::kRowAlignmentBytes) ||
        2 * pairs % RopeAppend::kThreadElements != 0) {
      return Decline("cos and sin need aligned rows of a multiple of ",
                     RopeAppend::kThreadElements / 2, " pairs, in float32 or x's type");
    }

    const Dims& dims = builder_.value(rope.x()).dims;
    RotationOperands& read = step_.rotation.emplace();
    const Dims tokens(dims.begin(), dims.end() - kHeadAxes);
    read.table_rows = RowCount(cos);
    if (rope.has_positions()) {
      ABSL_ASSIGN_OR_RETURN(read.positions, Flatten(rope.positions(), tokens, 0));
    } else if (read.table_rows != 1 && cos.dim(-2) != tokens.back()) {
      return Decline("without positions, cos and sin need a row for each token of a sequence");
    }
    ABSL_ASSIGN_OR_RETURN(read.cos, Flatten(rope.cos(), cos.dims, 1));
    ABSL_ASSIGN_OR_RETURN(read.sin, Flatten(rope.sin(), cos.dims, 1));
    ABSL_ASSIGN_OR_RETURN(read.x, HeadsOf(rope.x(), dims));
    ABSL_ASSIGN_OR_RETURN(read.y, HeadsOf(rope.y(), dims));
    step_.fixed.heads = static_cast<int>(builder_.Largest(builder_.value(rope.x()).dim(-2)));
    step_.fixed.rotation = {.heads = step_.fixed.heads,
                            .has_float32_tables = cos.type == DataType::kFloat32,
                            .pairs = static_cast<int>(pairs),
                            .interleaved = rope.interleaved(),
                            .faults = {.node = rotation.node}};
    return absl::OkStatus();
  }

  absl::Status ReadNorm(const MatmulFusion::Norm& norm) {
    step_.fixed.rotation.normalizes = true;
    step_.fixed.rotation.epsilon = static_cast<float>(norm.epsilon);
    if (!norm.scale) return absl::OkStatus();
    Strided& scale = step_.rotation->norm_scale;
    ABSL_ASSIGN_OR_RETURN(scale, HeadsOf(*norm.scale, builder_.value(*step_.rotation->x.id).dims));
    return absl::OkStatus();
  }

  absl::Status ReadAppend(const MatmulFusion::Append& fused) {
    const v1::CacheAppend& append = fused.append;
    const Value& values = builder_.value(append.values());
    const Value& cache = builder_.value(append.cache());
    const Value& starts = Table(append.positions());
    if (values.ragged || append.has_lengths() || starts.type != DataType::kInt32 ||
        (append.has_page_table() && Table(append.page_table()).type != DataType::kInt32)) {
      return Decline("an append needs int32 indices, and takes no ragged values or lengths");
    }
    if ((cache.type != values.type && !IsOcpFp8(cache.type)) ||
        !cache.HasAlignedRows(hopper::kRowAlignmentBytes)) {
      return Decline("a cache needs aligned heads, in FP8 or the type of its values");
    }
    if (RowCount(values, kHeadAxes) != step_.tokens ||
        fused.first_column % step_.fixed.head_dim != 0) {
      return Decline("");
    }

    AppendOperands read = {.cache = static_cast<ValueId>(append.cache()),
                           .page_table = Optional(append.has_page_table(), append.page_table()),
                           .sequence_tokens = values.dim(1)};
    ABSL_ASSIGN_OR_RETURN(read.values, HeadsOf(append.values(), values.dims));
    ABSL_ASSIGN_OR_RETURN(read.starts, Flatten(append.positions(), {values.dim(0)}, 0));
    if (append.has_scale()) {
      if (!IsOcpFp8(cache.type) || builder_.value(append.scale()).type != DataType::kFloat32) {
        return Decline("it takes only float32 scales, for an FP8 cache");
      }
      ABSL_ASSIGN_OR_RETURN(read.scales, Flatten(append.scale(), {values.dim(-2)}, 0));
    }

    RopeAppend::Append& fixed = step_.fixed.appends[step_.appends.size()];
    fixed = {.heads = static_cast<int>(builder_.Largest(values.dim(-2))),
             .cache_type = cache.type,
             .faults = {.node = fused.node}};
    if (fused.rotated) {
      fixed.first_head = static_cast<int>(fused.first_column / step_.fixed.head_dim);
      read.values = {};
    } else {
      fixed.first_head = std::exchange(step_.fixed.heads, step_.fixed.heads + fixed.heads);
    }
    step_.appends.push_back(std::move(read));
    return absl::OkStatus();
  }

  const VariantBuilder& builder_;
  RopeAppendStep step_;
};

absl::StatusOr<RopeAppendStep> StepFor(const Operation& operation, const VariantBuilder& builder) {
  if (!HoldsAccumulators(FromProto(operation.node.compute_data_type())) ||
      builder.device().compute_capability != hopper::kComputeCapability) {
    return Decline("");
  }
  if (!operation.fusion.empty()) return StepReader(builder).Read(operation.fusion);
  return StepReader(builder).Read(
      {.rotation = {{operation.sources.front(), operation.node.rope()}}});
}

absl::Status SupportsFused(const Operation& operation, const VariantBuilder& builder) {
  return operation.fusion.empty() ? Decline("") : StepFor(operation, builder).status();
}

// The portable kernel has the same name, and takes the rest.
absl::Status SupportsAlone(const Operation& operation, const VariantBuilder& builder) {
  return StepFor(operation, builder).ok() ? absl::OkStatus() : Decline("");
}

absl::Status Lower(const Operation& operation, VariantBuilder& builder) {
  ABSL_ASSIGN_OR_RETURN(RopeAppendStep step, StepFor(operation, builder));
  builder.Emit(std::move(step));
  return absl::OkStatus();
}

constexpr std::array<Lowering, 3> kLowerings = {{
    {v1::Node::kRope, "rope_append", SupportsFused, Lower, /*takes_fusion=*/true},
    {v1::Node::kCacheAppend, "rope_append", SupportsFused, Lower, /*takes_fusion=*/true},
    {v1::Node::kRope, "rope", SupportsAlone, Lower},
}};

}  // namespace

Lowerings HopperRopeLowerings() { return kLowerings; }

}  // namespace kernelwire::cuda
