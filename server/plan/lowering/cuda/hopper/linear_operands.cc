#include "server/plan/lowering/cuda/hopper/linear_operands.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/cuda/hopper/launch.h"
#include "server/plan/ir/strides.h"

namespace kernelwire::cuda {
namespace {

constexpr int64_t kAlignment = hopper::kRowAlignmentBytes;
// It leaves the kernels room to count bytes, and to round up, in 32 bits.
constexpr int64_t kMaxExtent = int64_t{1} << 29;

// 0 along a dimension that the value lacks or does not vary in.
Dim StrideAlong(const Value& value, int axis) {
  return value.rank() < -axis || value.dim(axis) == 1 ? Dim(0) : value.stride(axis);
}

absl::StatusOr<int32_t> Extent(const Dim& dim, std::string_view name) {
  const int64_t size = dim.constant().value_or(0);
  if (size < 1 || size > kMaxExtent) return Decline(name, " must be fixed, and at most 2^29");
  return static_cast<int32_t>(size);
}

}  // namespace

// Fills in the operands part by part. A part may rely on those before it.
class LinearOperands::Reader {
 public:
  explicit Reader(const VariantBuilder& builder) : builder_(builder) {}

  absl::Status ReadRows(ValueId a, std::string_view a_name, ValueId c, std::string_view c_name) {
    const Value& value = builder_.value(a);
    ABSL_ASSIGN_OR_RETURN(fixed().k, Extent(value.dim(-1), "K"));
    ABSL_ASSIGN_OR_RETURN(fixed().columns, Extent(builder_.value(c).dim(-1), "the columns"));
    ABSL_ASSIGN_OR_RETURN(operands_.a_, Rows(a, a_name));
    ABSL_ASSIGN_OR_RETURN(operands_.c_, Rows(c, c_name));
    if (!IsHalf(value.type) || !value.HasAlignedRows(kAlignment) ||
        !FillsMultipleOf(kAlignment, value.type, value.dim(-1))) {
      return Decline(a_name, " needs 16-bit rows that start and end on a multiple of 16 bytes");
    }
    operands_.rows_ = RowCount(value);
    return absl::OkStatus();
  }

  absl::Status ReadNorm(const MatmulFusion::Norm& norm) {
    for (const std::optional<ValueId> id : {norm.scale, norm.bias}) {
      if (!id) continue;
      const Value& value = builder_.value(*id);
      if (value.type != TypeOfA() || value.dim(-1) != fixed().k || RowStride(value) != 0 ||
          !value.HasAlignedRows(kAlignment)) {
        return Decline("the norm's scale and bias must each be one aligned row of ", TypeOfA());
      }
    }
    fixed().norm = {
        .present = true, .centered = norm.centered, .epsilon = static_cast<float>(norm.epsilon)};
    operands_.norm_scale_.id = norm.scale;
    operands_.norm_bias_.id = norm.bias;
    return absl::OkStatus();
  }

  absl::Status ReadProduct(const Operation& operation) {
    const MatmulFusion& fusion = operation.fusion;
    WeightValues weights = WeightsOf(operation);
    std::optional<ValueId> residual = fusion.residual;
    // The residual of a single row looks like a bias. As one, it would hold up the weights.
    // The tiled kernel, which takes more rows, cannot repeat a residual's row.
    if (weights.bias && !builder_.IsReadOnly(*weights.bias) && !residual && !fusion.up &&
        builder_.value(*weights.bias).HasAlignedRows(kAlignment) &&
        builder_.Largest(operands_.rows_) <= hopper::kMaxSkinnyRows &&
        operation.epilogue.activation == Activation::kNone) {
      residual = std::exchange(weights.bias, std::nullopt);
    }

    fixed().epilogue = operation.epilogue;
    fixed().weight_type = builder_.value(weights.b).type;
    ABSL_ASSIGN_OR_RETURN(operands_.weights_, ReadWeights(weights));
    if (fusion.up) {
      ABSL_ASSIGN_OR_RETURN(operands_.up_, ReadWeights(*fusion.up));
      if (TypeOf(fusion.up->b) != TypeOf(weights.b) ||
          TypeOf(fusion.up->scale) != TypeOf(weights.scale) ||
          TypeOf(fusion.up->zero_point) != TypeOf(weights.zero_point)) {
        return Decline("the two weights of a gate must have one format");
      }
    }
    if (fixed().block_k == 0) fixed().block_k = fixed().k;
    ABSL_ASSIGN_OR_RETURN(operands_.residual_, Rows(residual, "the residual"));
    return absl::OkStatus();
  }

  absl::Status ReadHeads(const MatmulFusion& fusion) {
    if (!fusion.rotation && fusion.appends.empty()) return absl::OkStatus();
    if (fusion.up) return Decline("it takes no RoPE or cache append after a gate");
    if (fusion.appends.size() > fixed().appends.size()) {
      return Decline("it takes at most ", fixed().appends.size(), " cache appends");
    }
    // RoPE does not care where sequences end, so the appends have the first say in that.
    const Value& first =
        builder_.value(fusion.appends.empty() ? fusion.rotation->rope.x()
                                              : fusion.appends.front().append.values());
    ABSL_ASSIGN_OR_RETURN(fixed().head_dim, Extent(first.dim(-1), "head_dim"));
    sequences_ = first.dim(0);
    if (first.rank() == 4) operands_.tokens_ = first.dim(1);

    for (const MatmulFusion::Append& append : fusion.appends) {
      ABSL_ASSIGN_OR_RETURN(operands_.appends_.emplace_back(), ReadAppend(append));
    }
    if (fusion.rotation) {
      ABSL_ASSIGN_OR_RETURN(operands_.rotation_, ReadRotation(*fusion.rotation));
    }
    return absl::OkStatus();
  }

  LinearOperands Finish() && {
    bool is_constant = IsReadOnly(operands_.norm_scale_) && IsReadOnly(operands_.norm_bias_);
    for (const Weights* weights : {&operands_.weights_, &operands_.up_}) {
      is_constant = is_constant && IsReadOnly(weights->values) && IsReadOnly(weights->scale) &&
                    IsReadOnly(weights->zero_point) && IsReadOnly(weights->bias);
    }
    fixed().weights_are_constant = is_constant;
    return std::move(operands_);
  }

 private:
  hopper::Linear& fixed() { return operands_.fixed_; }
  DataType TypeOf(std::optional<ValueId> id) const {
    return id ? builder_.value(*id).type : DataType::kUnset;
  }
  DataType TypeOfA() const { return TypeOf(operands_.a_.id); }
  bool IsReadOnly(const Table& table) const { return !table.id || builder_.IsReadOnly(*table.id); }

  absl::StatusOr<Table> Rows(std::optional<int64_t> id, std::string_view name,
                             int row_axes = 1) const {
    if (!id) return Table{};
    const Value& value = builder_.value(*id);
    if (!HoldsAccumulators(value.type))
      return Decline(name, " is ", value.type, ", not a 16- or 32-bit float");
    std::optional<Dim> stride = RowStride(value, row_axes);
    if (!stride) return Decline(name, " needs contiguous rows with one stride between them");
    return Table{.id = static_cast<ValueId>(*id), .outer_stride = *std::move(stride)};
  }

  absl::StatusOr<Weights> ReadWeights(const WeightValues& weights) {
    const Value& b = builder_.value(weights.b);
    const bool is_quantized = b.type == DataType::kFp8E4M3 || b.type == DataType::kInt8 ||
                              b.type == DataType::kInt4 || b.type == DataType::kFp4E2M1;
    if (!is_quantized && (b.type != TypeOfA() || weights.scale)) {
      return Decline(
          "b must be fp8_e4m3, int8, int4, fp4_e2m1, or of a's type and without a scale");
    }
    if (RowCount(b, 2) != 1) return Decline("all the rows must share one b");
    const Dim column_stride = StrideAlong(b, -1);
    if (b.stride(-2) != 1 || b.alignment_bytes % kAlignment != 0 ||
        !FillsMultipleOf(kAlignment, b.type, column_stride) ||
        !FillsMultipleOf(kAlignment, b.type, b.dim(-2))) {
      return Decline("b needs contiguous columns that start and end on a multiple of 16 bytes");
    }

    if (weights.scale) {
      const DataType type = builder_.value(*weights.scale).type;
      if (!HoldsAccumulators(type) && type != DataType::kFp8E4M3 && type != DataType::kFp8E8M0) {
        return Decline("it takes no scales of type ", type);
      }
    }
    if (weights.zero_point &&
        (b.type != DataType::kInt4 || builder_.value(*weights.zero_point).type != b.type)) {
      return Decline("it takes only int4 zero points, for an int4 b");
    }
    Weights read = {.values = {.id = weights.b, .outer_stride = column_stride}};
    ABSL_ASSIGN_OR_RETURN(read.scale, Blocks(weights.scale));
    ABSL_ASSIGN_OR_RETURN(read.zero_point, Blocks(weights.zero_point));
    ABSL_ASSIGN_OR_RETURN(read.bias, Rows(weights.bias, "the bias"));
    return read;
  }

  // All the tables that vary along K must agree on the size of a block.
  absl::StatusOr<Table> Blocks(std::optional<ValueId> id) {
    if (!id) return Table{};
    const Value& value = builder_.value(*id);
    ABSL_ASSIGN_OR_RETURN(const int32_t across, Extent(value.dim(-1), "the number of blocks"));
    const uint32_t span = across <= 1 ? 1 : fixed().columns / across;
    if (span != 1 && (BitsOf(fixed().weight_type) != 8 || !std::has_single_bit(span))) {
      return Decline("a block of scales may span only a power of two of columns, of an 8-bit b");
    }
    if (value.rank() > 1 && value.dim(-2) != 1) {
      ABSL_ASSIGN_OR_RETURN(const int32_t blocks, Extent(value.dim(-2), "the number of blocks"));
      const int32_t k = fixed().k / blocks;
      if (!std::has_single_bit(static_cast<uint32_t>(k)) ||
          !FillsMultipleOf(hopper::kLeastBlockBytes, fixed().weight_type, k) ||
          (fixed().block_k != 0 && fixed().block_k != k)) {
        return Decline("blocks of scales must have one size, a power of two that covers at least ",
                       hopper::kLeastBlockBytes, " bytes of b");
      }
      fixed().block_k = k;
    }
    return Table{.id = id,
                 .outer_stride = StrideAlong(value, -1),
                 .inner_stride = StrideAlong(value, -2),
                 .column_shift = std::countr_zero(span)};
  }

  absl::StatusOr<hopper::HeadRange> Heads(const Value& heads, int64_t first_column) {
    const int32_t head_dim = fixed().head_dim;
    if (heads.dim(-1) != head_dim || head_dim % 2 != 0 || first_column % head_dim != 0 ||
        fixed().columns % head_dim != 0) {
      return Decline("c must be made of whole heads of one even size");
    }
    ABSL_ASSIGN_OR_RETURN(const int32_t columns, Extent(RowLength(heads, 2), "the heads"));
    return hopper::HeadRange{static_cast<int32_t>(first_column), columns};
  }

  absl::StatusOr<Rotation> ReadRotation(const MatmulFusion::Rotation& rotation) {
    const v1::Rope& rope = rotation.rope;
    const Value& x = builder_.value(rope.x());
    if (!rope.has_positions() || builder_.value(rope.positions()).type != DataType::kInt32) {
      return Decline("RoPE needs int32 positions");
    }
    Value positions = {.dims = Dims(x.dims.begin(), x.dims.end() - 2)};
    positions.strides = BroadcastStrides(builder_.value(rope.positions()), positions.dims);
    const auto strides = ReshapedStrides(positions, {sequences_, operands_.tokens_});
    if (!strides) return Decline("RoPE and the appends split the rows into different sequences");

    const Value& cos = builder_.value(rope.cos());
    ABSL_RETURN_IF_ERROR(Extent(cos.dim(-1), "the number of pairs").status());
    if (builder_.Largest(cos.dim(0)) > std::numeric_limits<int32_t>::max()) {
      return Decline("cos has too many rows");
    }
    Rotation read = {
        .node = rotation.node,
        .positions = {static_cast<ValueId>(rope.positions()), strides->front(), strides->back()},
        .interleaved = rope.interleaved()};
    ABSL_ASSIGN_OR_RETURN(read.heads, Heads(x, rotation.first_column));
    ABSL_ASSIGN_OR_RETURN(read.y, Rows(rope.y(), "RoPE's y", 2));
    ABSL_ASSIGN_OR_RETURN(read.cos, Rows(rope.cos(), "cos"));
    ABSL_ASSIGN_OR_RETURN(read.sin, Rows(rope.sin(), "sin"));
    return read;
  }

  absl::StatusOr<Append> ReadAppend(const MatmulFusion::Append& fused) {
    const v1::CacheAppend& append = fused.append;
    const Value& values = builder_.value(append.values());
    const Value& cache = builder_.value(append.cache());
    const Value& starts = builder_.value(append.positions());
    if (values.ragged || append.has_lengths() || append.has_scale()) {
      return Decline("an append takes no ragged values, lengths or scale");
    }
    if (starts.type != DataType::kInt32) return Decline("an append needs int32 positions");
    if (values.dim(0) != sequences_) return Decline("the appends have different batch sizes");
    if (!HoldsAccumulators(cache.type) || cache.stride(-1) != 1 ||
        (cache.dim(-2) != 1 && cache.stride(-2) != cache.dim(-1))) {
      return Decline("a cache needs 16- or 32-bit floats, with the heads of a slot side by side");
    }

    Append read = {.node = fused.node,
                   .rotated = fused.rotated,
                   .cache = static_cast<ValueId>(append.cache()),
                   .starts = {static_cast<ValueId>(append.positions()), StrideAlong(starts, -1)}};
    ABSL_ASSIGN_OR_RETURN(read.heads, Heads(values, fused.first_column));
    if (append.has_page_table()) {
      const Value& table = builder_.value(append.page_table());
      read.page_table = {static_cast<ValueId>(append.page_table()), table.stride(0),
                         table.stride(1)};
    }
    return read;
  }

  const VariantBuilder& builder_;
  LinearOperands operands_;
  Dim sequences_;
};

absl::StatusOr<LinearOperands> LinearOperands::OfMatmul(const Operation& operation,
                                                        const VariantBuilder& builder) {
  const v1::Matmul& matmul = operation.node.matmul();
  if (matmul.has_a_scale() || matmul.has_c_scale()) return Decline("it scales neither a nor c");
  Reader reader(builder);
  ABSL_RETURN_IF_ERROR(reader.ReadRows(static_cast<ValueId>(matmul.a()), "a",
                                       static_cast<ValueId>(matmul.c()), "c"));
  ABSL_RETURN_IF_ERROR(reader.ReadProduct(operation));
  if (const auto& norm = operation.fusion.norm) ABSL_RETURN_IF_ERROR(reader.ReadNorm(*norm));
  ABSL_RETURN_IF_ERROR(reader.ReadHeads(operation.fusion));
  return std::move(reader).Finish();
}

absl::StatusOr<LinearOperands> LinearOperands::OfNorm(const MatmulFusion::Norm& norm, ValueId x,
                                                      ValueId y, const VariantBuilder& builder) {
  Reader reader(builder);
  ABSL_RETURN_IF_ERROR(reader.ReadRows(x, "x", y, "y"));
  ABSL_RETURN_IF_ERROR(reader.ReadNorm(norm));
  return std::move(reader).Finish();
}

}  // namespace kernelwire::cuda
