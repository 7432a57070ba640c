// When the Hopper kernels for linear layers are chosen.

#include "kernels/cuda/matmul/hopper/linear.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "base/portable.h"
#include "graph/ir/data_type.h"
#include "kernels/cuda/hopper/launch.h"
#include "kernels/cuda/matmul/hopper/gemv/gemv.h"
#include "kernels/cuda/matmul/hopper/narrow/narrow.h"
#include "kernels/cuda/matmul/hopper/swap_ab/swap_ab.h"
#include "kernels/cuda/matmul/hopper/tiled/shapes.h"
#include "kernels/cuda/matmul/hopper/tiled/tiled.h"
#include "server/plan/ir/strides.h"
#include "server/plan/lowering/cuda/hopper/launch.h"
#include "server/plan/lowering/cuda/hopper/linear_operands.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

// See TiledPays.
constexpr int64_t kShortK = 2048;
constexpr int64_t kTinyK = 512;
constexpr int64_t kLeastPlainColumns = 256;
constexpr int64_t kMaxPlainElements = int64_t{1} << 22;

// Few columns leave most multiprocessors without work, as the narrow kernel never splits K
// between them. On a long K that costs far more than the launches that it saves.
constexpr int64_t kFewColumns = 512;
constexpr int64_t kLongK = 65536;
// The narrow kernel beats the others with one wave of blocks, up to this K. With more waves than
// these, even cuBLASLt and a pass over c are faster.
constexpr int64_t kMaxNarrowK = hopper::kMaxNarrowNormK;
constexpr int64_t kMaxNarrowWaves = 4;

// The swap-AB kernel needs a product this large along N and K to make up for its slower start.
constexpr int64_t kLeastSwapAbSide = 2048;
// It beats cuBLASLt on the logits of a batch, where its persistent blocks take several tiles each.
constexpr int64_t kLeastWideColumns = 65536;
constexpr int64_t kMaxWideRows = 64;

// The row norm has less latency than the portable norm, and less throughput. It starts a block for
// each row, which takes longer than a short row does.
constexpr bool RowNormPays(int64_t rows, int64_t length) {
  constexpr int64_t kMostRows = 2048;
  constexpr int64_t kLeastLength = 256;
  constexpr int64_t kMostElements = 1 << 22;
  return rows <= hopper::kMaxSkinnyRows ||
         (rows <= kMostRows && length >= kLeastLength && length <= kMostElements / rows);
}

// A refusal that is not worth a note.
absl::Status NotExpected() { return Decline(""); }

// The most rows that `a` has in this variant, or 0 where these kernels are out of the question.
int64_t RowsOnHopper(const Operation& operation, const Value& a, const VariantBuilder& builder) {
  const DataType compute = FromProto(operation.node.compute_data_type());
  const bool applies = builder.device().compute_capability == hopper::kComputeCapability &&
                       IsHalf(a.type) && HoldsAccumulators(compute);
  return applies ? builder.Largest(RowCount(a)) : 0;
}

// Adds the step `cudaError_t launch(hopper::Linear, hopper::Launch)`.
template <typename Launcher>
absl::Status Emit(absl::StatusOr<LinearOperands> operands, VariantBuilder& builder,
                  Launcher launch) {
  if (!operands.ok()) return operands.status();
  builder.Emit([operands = *std::move(operands), launch,
                where = HopperLaunch(builder.device())](const StepContext& context) {
    return LaunchStatus(launch(operands.Bind(context), where.In(context)));
  });
  return absl::OkStatus();
}

template <auto kLaunch>
absl::Status LowerMatmul(const Operation& operation, VariantBuilder& builder) {
  return Emit(LinearOperands::OfMatmul(operation, builder), builder, kLaunch);
}

// The kernels count the bytes of a stride, and the bytes or nibbles of a table, in 32 bits.
bool IsWithin32Bits(const WeightValues& weights, const VariantBuilder& builder) {
  const auto fits = [&](const Value& value, const Dim& elements) {
    return elements.valid() && builder.Largest(elements) <=
                                   std::numeric_limits<int32_t>::max() / BytesOf(value.type, 1);
  };
  for (const std::optional<ValueId> id : {weights.scale, weights.zero_point}) {
    if (!id) continue;
    const Value& table = builder.value(*id);
    Dim extent = 1;
    for (int axis = 0; axis < table.rank(); ++axis) {
      extent = extent + (table.dim(axis) - 1) * table.stride(axis);
    }
    if (!fits(table, extent)) return false;
  }
  const Value& b = builder.value(weights.b);
  return fits(b, b.stride(-1));
}

absl::Status CheckWithin32Bits(const Operation& operation, const VariantBuilder& builder) {
  const WeightValues weights = WeightsOf(operation);
  if (IsWithin32Bits(weights, builder) &&
      IsWithin32Bits(operation.fusion.up.value_or(weights), builder)) {
    return absl::OkStatus();
  }
  return Decline("b's stride or scales span 2 GiB or more");
}

// Asks `takes(linear, scale_type)` about quantized weights. Those without scales count as having
// ones.
template <typename Takes>
absl::Status CheckScales(const Operation& operation, const VariantBuilder& builder, Takes takes) {
  ABSL_ASSIGN_OR_RETURN(const LinearOperands operands,
                        LinearOperands::OfMatmul(operation, builder));
  const hopper::Linear& linear = operands.fixed();
  const v1::Matmul& matmul = operation.node.matmul();
  const DataType a_type = builder.value(matmul.a()).type;
  const DataType type = matmul.has_b_scale() ? builder.value(matmul.b_scale()).type : a_type;
  if (linear.weight_type == a_type || takes(linear, type)) return absl::OkStatus();
  return Decline("with a in ", a_type, ", it takes no ", type, " scales for blocks of ",
                 linear.block_k, " ", linear.weight_type);
}

bool IsQuantized(const Operation& operation, const VariantBuilder& builder) {
  return BitsOf(builder.value(operation.node.matmul().b()).type) <= 8;
}

int64_t NarrowWaves(const Operation& operation, int64_t rows, const VariantBuilder& builder) {
  const int64_t columns = builder.Largest(builder.value(operation.node.matmul().c()).dim(-1));
  return CeilDiv(hopper::NarrowTiles(rows, columns, operation.fusion.up.has_value()),
                 builder.device().processors);
}

absl::Status CheckGemvWeights(const Operation& operation, const VariantBuilder& builder) {
  const WeightValues weights = WeightsOf(operation);
  const WeightValues up = operation.fusion.up.value_or(weights);
  const auto stride_along_k = [&](std::optional<ValueId> id) {
    if (!id) return Dim(0);
    const Value& table = builder.value(*id);
    return table.rank() < 2 || table.dim(-2) == 1 ? Dim(0) : table.stride(-2);
  };
  if (stride_along_k(weights.scale) != stride_along_k(up.scale) ||
      stride_along_k(weights.zero_point) != stride_along_k(up.zero_point)) {
    return Decline("the tables of a gate's two weights must have one stride along K");
  }
  return CheckScales(operation, builder, [](const hopper::Linear& linear, DataType /*type*/) {
    return BitsOf(linear.weight_type) == 4 || linear.block_k == linear.k ||
           linear.block_k >= hopper::kLeastGemvByteBlock;
  });
}

absl::Status SupportsSkinny(const Operation& operation, const VariantBuilder& builder) {
  const Value& a = builder.value(operation.node.matmul().a());
  const int64_t rows = RowsOnHopper(operation, a, builder);
  if (rows == 0) return NotExpected();
  if (rows > hopper::kMaxSkinnyRows) {
    return Decline("it takes at most ", hopper::kMaxSkinnyRows, " rows");
  }
  const int64_t k = builder.Largest(a.dim(-1));
  const bool is_gemv = hopper::IsForGemv(rows, k);
  if (!is_gemv && (IsQuantized(operation, builder) ||
                   NarrowWaves(operation, rows, builder) > kMaxNarrowWaves)) {
    return NotExpected();
  }
  ABSL_RETURN_IF_ERROR(CheckGemvWeights(operation, builder));
  const Value& c = builder.value(operation.node.matmul().c());
  const int64_t columns = builder.Largest(c.dim(-1));
  if (columns < hopper::kLeastSkinnyColumns) {
    return Decline("it takes at least ", hopper::kLeastSkinnyColumns, " columns");
  }
  if (columns < kFewColumns && k > kLongK) {
    return Decline("it needs ", kFewColumns, " columns for a K of more than ", kLongK);
  }
  ABSL_RETURN_IF_ERROR(CheckWithin32Bits(operation, builder));
  if (operation.fusion.norm && (rows > 1 || BytesOf(a.type, k) > hopper::kMaxNormedBytes)) {
    return Decline("it normalizes only one row, of at most ", hopper::kMaxNormedBytes, " bytes");
  }
  return absl::OkStatus();
}

cudaError_t LaunchSkinnyLinear(const hopper::Linear& linear, const hopper::Launch& launch) {
  const bool is_gemv = hopper::IsForGemv(linear.rows, linear.k);
  return (is_gemv ? hopper::LaunchGemv : hopper::LaunchNarrowLinear)(linear, launch);
}

// The tiled kernel is as fast as cuBLASLt on a short K, and on any while its large tiles keep
// every multiprocessor busy. So it is chosen where it also saves a pass over c.
bool TiledPays(const Operation& operation, const VariantBuilder& builder) {
  const Value& a = builder.value(operation.node.matmul().a());
  const Value& c = builder.value(operation.node.matmul().c());
  const hopper::tiled::Product product{.rows = RowsOnHopper(operation, a, builder),
                                       .columns = builder.Largest(c.dim(-1)),
                                       .gated = operation.fusion.up.has_value(),
                                       .multiprocessors = builder.device().processors};
  if (product.rows <= hopper::kMaxSkinnyRows ||
      std::max(product.rows, product.columns) > hopper::kMaxTiledExtent) {
    return false;
  }
  const int64_t k = builder.Largest(a.dim(-1));
  const Activation activation = operation.epilogue.activation;
  const bool has_residual = operation.fusion.residual.has_value();
  if (product.gated || activation == Activation::kClamp || activation == Activation::kGelu ||
      activation == Activation::kSwish || (has_residual && activation != Activation::kNone)) {
    return k <= kShortK || product.FillsLargeTiles();
  }
  // cuBLASLt adds a residual too, but starts later after the kernel before, and does not prefetch
  // it.
  if (has_residual) return k <= (product.FillsLargeTiles() ? kShortK : kShortK / 2);
  // With no pass to save, it wins only where starting is most of the work.
  return k <= kTinyK && product.columns >= kLeastPlainColumns &&
         product.rows * product.columns <= kMaxPlainElements;
}

// What the two kernels that load through TMA need, beside the format of the weights.
absl::Status CheckTmaOperands(const Operation& operation, const VariantBuilder& builder) {
  const MatmulFusion& fusion = operation.fusion;
  const Value& a = builder.value(operation.node.matmul().a());
  const Value& c = builder.value(operation.node.matmul().c());
  if (fusion.norm) return Decline("it takes no norm");
  ABSL_RETURN_IF_ERROR(LinearOperands::OfMatmul(operation, builder).status());

  const WeightValues weights = WeightsOf(operation);
  const WeightValues up = fusion.up.value_or(weights);
  const auto is_like_a = [&](std::optional<ValueId> id) {
    return !id || builder.value(*id).type == a.type;
  };
  if (c.type != a.type || !is_like_a(weights.bias) || !is_like_a(up.bias) ||
      !is_like_a(fusion.residual)) {
    return Decline("c, the biases and the residual must be ", a.type);
  }
  // TMA cannot repeat a row, and a stride with a name in it may be 0 in some call.
  const auto advances = [](const Dim& stride) { return stride.constant().value_or(0) > 0; };
  const auto has_tma_rows = [&](const Value& value) {
    return value.HasAlignedRows(hopper::kRowAlignmentBytes) &&
           (builder.Largest(RowCount(value)) <= 1 || advances(RowStride(value).value_or(0)));
  };
  if (!has_tma_rows(a) || !has_tma_rows(c) ||
      (fusion.residual && !has_tma_rows(builder.value(*fusion.residual))) ||
      !FillsMultipleOf(hopper::kRowAlignmentBytes, c.type, c.dim(-1)) ||
      !advances(builder.value(weights.b).stride(-1)) || !advances(builder.value(up.b).stride(-1))) {
    return Decline("it needs rows that start and end on a multiple of 16 bytes, and do not repeat");
  }
  return absl::OkStatus();
}

bool HasHeads(const MatmulFusion& fusion) { return fusion.rotation || !fusion.appends.empty(); }

absl::Status SupportsTiled(const Operation& operation, const VariantBuilder& builder) {
  if (IsQuantized(operation, builder) || !TiledPays(operation, builder)) return NotExpected();
  if (HasHeads(operation.fusion)) return Decline("it takes no RoPE or cache append");
  return CheckTmaOperands(operation, builder);
}

absl::Status CheckSwapAbHeads(const Operation& operation, int64_t rows,
                              const VariantBuilder& builder) {
  if (rows > hopper::kMaxSwapAbHeadRows) {
    return Decline("it takes RoPE and cache appends for at most ", hopper::kMaxSwapAbHeadRows,
                   " rows");
  }
  const MatmulFusion& fusion = operation.fusion;
  ABSL_ASSIGN_OR_RETURN(const LinearOperands operands,
                        LinearOperands::OfMatmul(operation, builder));
  const int head_dim = operands.fixed().head_dim;
  const auto is_like_c = [&](int64_t id) {
    const Value& value = builder.value(id);
    return value.type == builder.value(operation.node.matmul().c()).type &&
           value.HasAlignedRows(hopper::kRowAlignmentBytes);
  };
  if (head_dim % hopper::kSwapAbHeadMultiple != 0 ||
      (fusion.rotation && !is_like_c(fusion.rotation->rope.y())) ||
      !std::ranges::all_of(fusion.appends, is_like_c,
                           [](const auto& fused) { return fused.append.cache(); })) {
    return Decline("heads need c's type, and must start and end on a multiple of 16 bytes");
  }
  if (!fusion.rotation) return absl::OkStatus();
  const v1::Rope& rope = fusion.rotation->rope;
  if (!builder.value(rope.cos()).dim(-1).IsMultipleOf(hopper::kSwapAbPairsMultiple) ||
      (!rope.interleaved() && !hopper::SwapAbTilesHold(head_dim))) {
    return Decline("RoPE must rotate a multiple of ", hopper::kSwapAbPairsMultiple,
                   " pairs, and be interleaved or have heads that divide 192 or 256");
  }
  return absl::OkStatus();
}

// From two rows on it beats every other kernel on quantized weights, and the narrow kernel on a
// large product. On 16-bit weights it keeps up with cuBLASLt, and so is chosen if it saves a pass.
bool SwapAbPays(const Operation& operation, int64_t rows, const VariantBuilder& builder) {
  const MatmulFusion& fusion = operation.fusion;
  const bool is_skinny = SupportsSkinny(operation, builder).ok();
  if (is_skinny && rows == 1) return false;
  if (IsQuantized(operation, builder)) return true;
  const auto last_dim = [&](int64_t id) { return builder.Largest(builder.value(id).dim(-1)); };
  const v1::Matmul& matmul = operation.node.matmul();
  // With a tiny K, a second wave takes less time than this kernel needs to start.
  const int64_t narrow_waves = last_dim(matmul.a()) <= kTinyK ? 2 : 1;
  if (rows <= hopper::kMaxSkinnyRows && (NarrowWaves(operation, rows, builder) > narrow_waves ||
                                         (is_skinny && last_dim(matmul.a()) > kMaxNarrowK))) {
    return true;
  }
  const bool saves_a_pass = fusion.up || fusion.residual || HasHeads(fusion);
  const bool is_wide = last_dim(matmul.c()) >= kLeastWideColumns && rows <= kMaxWideRows;
  return std::min(last_dim(matmul.a()), last_dim(matmul.c())) >= kLeastSwapAbSide &&
         (is_skinny || is_wide || (saves_a_pass && rows <= hopper::kMaxUnquantizedSwapAbRows));
}

absl::Status SupportsSwapAb(const Operation& operation, const VariantBuilder& builder) {
  const Value& a = builder.value(operation.node.matmul().a());
  const int64_t rows = RowsOnHopper(operation, a, builder);
  if (rows == 0 || rows > hopper::kMaxTiledExtent || !SwapAbPays(operation, rows, builder)) {
    return NotExpected();
  }
  ABSL_RETURN_IF_ERROR(CheckTmaOperands(operation, builder));
  if (HasHeads(operation.fusion)) ABSL_RETURN_IF_ERROR(CheckSwapAbHeads(operation, rows, builder));
  ABSL_RETURN_IF_ERROR(CheckWithin32Bits(operation, builder));
  return CheckScales(operation, builder, [&](const hopper::Linear& linear, DataType type) {
    if (linear.block_k == linear.k) return true;
    if (BitsOf(linear.weight_type) == 4) return hopper::ScalesFit(a.type, type);
    return linear.block_k >= hopper::kLeastSwapAbByteBlock &&
           rows <= hopper::kMaxSwapAbByteBlockRows;
  });
}

// It pays where a long K has so few results that the other kernels would use few multiprocessors.
absl::Status SupportsNarrow(const Operation& operation, const VariantBuilder& builder) {
  constexpr int64_t kLeastK = 1024;
  constexpr int64_t kMaxSide = 512;  // Of c.
  const MatmulFusion& fusion = operation.fusion;
  const Value& a = builder.value(operation.node.matmul().a());
  const int64_t rows = RowsOnHopper(operation, a, builder);
  if (rows == 0 || rows > kMaxSide || IsQuantized(operation, builder) || fusion.up ||
      fusion.residual || HasHeads(fusion) || operation.epilogue.activation != Activation::kNone ||
      (fusion.norm && (fusion.norm->centered || !fusion.norm->scale || fusion.norm->bias))) {
    return NotExpected();
  }
  const absl::StatusOr<LinearOperands> operands = LinearOperands::OfMatmul(operation, builder);
  if (!operands.ok()) return NotExpected();
  const hopper::Linear& linear = operands->fixed();
  const bool pays = linear.k >= std::max(kLeastK, int64_t{4} * linear.columns) &&
                    linear.k <= kMaxNarrowK && linear.columns <= kMaxSide &&
                    NarrowWaves(operation, rows, builder) == 1;
  return pays ? absl::OkStatus() : NotExpected();
}

absl::StatusOr<LinearOperands> NormOperands(const Operation& operation,
                                            const VariantBuilder& builder) {
  const v1::Node& node = operation.node;
  const bool is_rms = node.has_rms_norm();
  const auto x = static_cast<ValueId>(is_rms ? node.rms_norm().x() : node.layer_norm().x());
  const auto y = static_cast<ValueId>(is_rms ? node.rms_norm().y() : node.layer_norm().y());
  const int64_t rows = RowsOnHopper(operation, builder.value(x), builder);
  const std::optional<MatmulFusion::Norm> norm = AsRowNorm(node, builder.value(x));
  if (!norm || rows == 0 || rows > hopper::kMaxNormRows) return NotExpected();
  if (!RowNormPays(rows, builder.Largest(builder.value(x).dim(-1)))) return NotExpected();
  if (builder.value(y).type != builder.value(x).type ||
      !builder.value(y).HasAlignedRows(hopper::kRowAlignmentBytes)) {
    return Decline("y needs x's type, and rows that start on a multiple of 16 bytes");
  }
  return LinearOperands::OfNorm(*norm, x, y, builder);
}

absl::Status SupportsNorm(const Operation& operation, const VariantBuilder& builder) {
  return NormOperands(operation, builder).status();
}

absl::Status LowerNorm(const Operation& operation, VariantBuilder& builder) {
  return Emit(NormOperands(operation, builder), builder,
              [](const hopper::Linear& linear, const hopper::Launch& launch) {
                return hopper::LaunchRowNorm(linear, linear.c, launch);
              });
}

constexpr std::array<Lowering, 6> kLowerings = {{
    {.op = v1::Node::kMatmul,
     .kernel = "swap_ab_matmul",
     .supports = SupportsSwapAb,
     .lower = LowerMatmul<hopper::LaunchSwapAbLinear>,
     .takes_fusion = true},
    {.op = v1::Node::kMatmul,
     .kernel = "skinny_matmul",
     .supports = SupportsSkinny,
     .lower = LowerMatmul<LaunchSkinnyLinear>,
     .takes_fusion = true},
    {.op = v1::Node::kMatmul,
     .kernel = "narrow_matmul",
     .supports = SupportsNarrow,
     .lower = LowerMatmul<hopper::LaunchNarrowLinear>,
     .takes_fusion = true},
    {.op = v1::Node::kMatmul,
     .kernel = "tiled_matmul",
     .supports = SupportsTiled,
     .lower = LowerMatmul<hopper::LaunchTiledLinear>,
     .takes_fusion = true},
    {v1::Node::kRmsNorm, "row_norm", SupportsNorm, LowerNorm},
    {v1::Node::kLayerNorm, "row_norm", SupportsNorm, LowerNorm},
}};

}  // namespace

Lowerings HopperLinearLowerings() { return kLowerings; }

}  // namespace kernelwire::cuda
